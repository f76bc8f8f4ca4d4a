"""Finding and reading files, on a disk, a mount or a server. All POSIX calls are in here."""
