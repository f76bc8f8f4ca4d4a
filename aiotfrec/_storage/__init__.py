"""Finding, reading and writing files, on a disk, a mount or a server. All POSIX calls are in here.

Listing fixes each `File` at one version, and every read is checked against it, so versions never mix.
A `Backend` makes single attempts. `Storage` picks the back end and adds the `RetryPolicy`: a limit on
requests in flight, a timeout for each, and retries of transient failures.
"""
