"""Which record comes when, and how far a stream has come. Integers only."""
