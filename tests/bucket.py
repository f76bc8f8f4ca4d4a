"""A bucket on loopback, in the test's own process, which is read through its plain HTTP URLs."""

import contextlib
import threading

import slowstore


@contextlib.contextmanager
def serving(folder, handler=slowstore.Handler):
    with slowstore.Store(folder, latency_ms=0, mbps=1e6) as store:
        store.RequestHandlerClass = handler
        thread = threading.Thread(target=store.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield store
        finally:
            store.shutdown()
            thread.join()


def urls_of(store, paths):
    return [f"{store.url}/b/{path.relative_to(store.folder)}" for path in paths]


def fetched(store):
    """Return the bytes sent since the last call. A listing of a web server asks for one of each file."""
    counts, store.counts = store.counts, type(store.counts)()
    return counts["bytes"]
