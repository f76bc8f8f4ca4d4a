"""What a stream is: its options, its sources, and the `StreamSpec` that checks them. No I/O."""
