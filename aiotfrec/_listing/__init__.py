"""From a pattern to files: globs, folders, name@N, and what the names of files and shards mean."""
