"""From a file to its bytes, on a disk or a mount (`local`) or behind a URL (`remote`). It only reads.

Listing fixes each `File` at one version, and every read is checked against it, so versions never mix.
A `Backend` makes single attempts. `Storage` picks the back end and adds the `RetryPolicy`: a limit on
requests in flight, a timeout for each, and retries of transient failures.

`urls.SCHEMES` has all that is known of each URL scheme, such as its back end.
For URLs, fsspec's file systems turn `storage_options` into a login and a client, but S3, Google, Azure,
the Hub and HTTP each have a back end that makes its own requests: one for each read or page of a listing.
"""
