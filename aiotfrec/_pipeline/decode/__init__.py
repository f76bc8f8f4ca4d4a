"""The stages from raw records to columns, and what becomes of the records that fail."""
