"""Finding, reading and writing files, on a disk, a mount or a server. All POSIX calls are in here.

Listing fixes each `File` at one version, and every read is checked against it, so versions never mix.
A `Backend` makes single attempts. `Storage` picks the back end and adds the `RetryPolicy`: a limit on
requests in flight, a timeout for each, and retries of transient failures.

For URLs, fsspec's file systems turn `storage_options` into a login and a client, but S3, Google, Azure,
the Hub and HTTP each have a back end that makes its own requests: one for each read or page of a listing.
"""
