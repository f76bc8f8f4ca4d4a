"""Reading files on a disk or a mount."""
