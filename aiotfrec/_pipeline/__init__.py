"""The stages of a stream, a file each, and the jobs that share their readers."""
