"""From records to columns. `decoder.py` runs the native or the portable engine, and then the fallback."""
