"""From stored bytes to verified records: frames, compression, finding records after damage, the index."""
