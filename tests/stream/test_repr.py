"""What `repr` says of a stream."""

import aiotfrec


def test_repr_follows_the_stream(tmp_path):
    paths = aiotfrec.write_shards(tmp_path / "a", ({"id": i} for i in range(12)), num_shards=3)
    batches = aiotfrec.stream(paths, batch_size=2, shuffle=aiotfrec.Shuffle(7), shard=aiotfrec.Shard(1, 2))
    start = f"<Stream of {paths[0]!r}, {paths[1]!r} and 1 more: batch_size=2, epochs=1, shuffle=True, seed=7"

    assert repr(batches) == f"{start}, rank=1, world_size=2>"
    next(batches)
    batches.close()
    assert repr(batches) == f"{start}, rank=1, world_size=2, epoch=0, step=0, closed>"


def test_repr_opens_nothing_and_shows_no_secret():
    url = "http://me:secret@127.0.0.1:1/train?token=secret"
    options = {"storage_options": {"key": "secret"}, "steps": 5}
    mix = aiotfrec.Mix({"web": aiotfrec.Source(url), "books": aiotfrec.Source("missing")})
    facts = "batch_size=32, epochs=1, shuffle=False, steps=5"

    for batches in (aiotfrec.records(url, **options), aiotfrec.stream(url, filter=bool, **options)):
        assert repr(batches) == f"<Stream of 'http://127.0.0.1:1/train': {facts}>"
    assert repr(aiotfrec.stream(mix, **options)) == f"<Stream of a mix of ['books', 'web']: {facts}>"
