"""Jobs over a whole data set: indexing, sampling and verifying.

Each is a coroutine of an `IOContext` and the files, and uses the same readers as a stream. So a stream,
a public function such as `count` and the command line can all run it, with the same retries and limits.
"""
