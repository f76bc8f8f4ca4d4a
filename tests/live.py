"""A folder in which files arrive, for the tests of `Follow`."""

import json
import os

import aiotfrec

from support import ID, write


class Folder:
    """Its records are numbered from 0, in the order in which they are added."""

    def __init__(self, path):
        self.path, self.count, self.ids = path, 0, {}

    def add(self, name, count=3, padding=0, compression="none", age=100):
        """Publish a file, whole, that was written `age` seconds ago."""
        numbers = self.ids[name] = list(range(self.count, self.count + count))
        self.count += count
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        rows = ({"id": n, "tokens": [n] * (1 + n % 3), "padding": bytes(padding)} for n in numbers)
        hidden = write(self.path / ".hidden", map(aiotfrec.encode_example, rows), compression)
        os.utime(hidden, (when := hidden.stat().st_mtime - age + self.count * 1e-3, when))
        hidden.rename(path)
        return numbers

    def end(self):
        self.path.mkdir(exist_ok=True)
        (self.path / "_SUCCESS").touch()

    def follow(self, pattern="", **options):
        return aiotfrec.Follow(self.path / pattern, **{"poll_seconds": 0.005, "until": "_SUCCESS"} | options)

    def stream(self, follow=None, **options):
        return aiotfrec.stream(follow or self.follow(), ID, **{"batch_size": 1} | options)


def take(stream, batches):
    return [number for _ in range(batches) for number in next(stream)["id"].tolist()]


def rest(stream):
    return [number for batch in stream for number in batch["id"].tolist()]


def saved(stream):
    return json.loads(json.dumps(stream.state_dict()))
