"""The defaults that depend on the storage, and that a state keeps them wherever it is resumed."""

import json

import pytest
from bucket import fetched, serving, urls_of

import aiotfrec
from aiotfrec import Mix, Shard, Shuffle, Source, stream
from aiotfrec._options import ranks_on_this_machine
from aiotfrec._storage.local.mounts import ObjectMount

from support import ID, flat, head_and_state, ids, make_files

MIB = 1 << 20
ROWS = {"filter": lambda batch: batch["id"] >= 0, "epochs": None, "steps": 8}


def shuffle(run_bytes=None):
    return Shuffle(3, 6 * MIB, 2, run_bytes=run_bytes)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_files(tmp_path_factory.mktemp("data"), [240, 200], padding=50_000)


@pytest.fixture
def mounted(files, monkeypatch):
    devices = {files[0].stat().st_dev: ObjectMount(None, 64 * MIB)}
    return lambda: monkeypatch.setattr(
        "aiotfrec._storage.local.backend.object_store_devices", lambda: devices
    )


@pytest.mark.parametrize(
    "options", [{"indexed": True}, {"shard": Shard(1, 2)}, {"shard": Shard(1, 2), **ROWS}]
)
def test_urls_get_runs_of_4_mib_and_the_state_keeps_them(store, files, options):
    urls, expected = urls_of(store, files), ids(files, shuffle=shuffle(4 * MIB), **options)
    assert ids(urls, shuffle=shuffle(), **options) == expected != ids(files, shuffle=shuffle(), **options)
    head, state = head_and_state(urls, 2, shuffle=shuffle(), **options)
    for run_bytes in (None, 4 * MIB):
        assert flat(head) + ids(files, shuffle=shuffle(run_bytes), state=state, **options) == expected
    with pytest.raises(ValueError, match="state is for run_bytes=4194304, but the stream has 1048576"):
        ids(urls, shuffle=shuffle(MIB), state=state, **options)
    _, unplanned = head_and_state(urls, 0, shuffle=shuffle(), **options)
    assert ids(urls, shuffle=shuffle(), state=unplanned, **options) == expected


def test_single_blocks_stay_so_on_any_storage(store, files, mounted):
    options = {"shuffle": shuffle(), "indexed": True}
    expected, (head, state) = ids(files, **options), head_and_state(files, 2, **options)
    mounted()
    for where in (files, urls_of(store, files)):
        assert flat(head) + ids(where, state=state, **options) == expected


def test_each_source_of_a_mix_has_its_own(store, files):
    mix = Mix({"near": Source(files), "far": Source(urls_of(store, files))})
    _, state = head_and_state(mix, 1, shuffle=True, shard=Shard(0, 2), epochs=None)
    runs = {name: source["order"].get("run_bytes") for name, source in state["sources"].items()}
    assert runs == {"near": None, "far": 4 * MIB}


def test_a_run_takes_one_request_or_two(store, files):
    urls = urls_of(store, files)
    aiotfrec.count(urls)
    fetched(store)
    assert sorted(ids(urls, shuffle=True, indexed=True)) == list(range(440))
    assert store.counts["read"] <= len(urls) + 2 * 7  # six runs, one of which the epoch's start cuts


def test_a_mount_gets_long_runs_only_where_all_ranks_see_it(files, mounted, caplog):
    long, single = (ids(files, shuffle=shuffle(size), shard=Shard(0, 1)) for size in (64 * MIB, None))
    half = ids(files, shuffle=shuffle(), shard=Shard(0, 2))
    mounted()
    assert ids(files, shuffle=shuffle(), shard=Shard(0, 1)) == long != single
    assert ids(files, shuffle=shuffle(MIB), shard=Shard(0, 2))
    assert not caplog.text
    assert ids(files, shuffle=shuffle(), shard=Shard(0, 2)) == half
    assert caplog.text.count("shuffle=aiotfrec.Shuffle(seed=3, run_bytes=64 << 20)") == 1


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", 1),
        ("RANK=1 WORLD_SIZE=4", 1),
        ("RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", 1),
        ("RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4", 4),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2", 2),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=1", 8),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2", 1),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1 RANK=0 WORLD_SIZE=8", 1),
    ],
)
def test_a_launcher_says_whether_the_ranks_share_a_machine(monkeypatch, variables, ranks):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert ranks_on_this_machine() == ranks


@pytest.mark.parametrize(("count", "indexed"), [(7, True), (8, False)])
def test_an_endless_row_stream_on_urls_needs_no_index_with_four_files_a_rank(tmp_path, cache, count, indexed):
    paths = make_files(tmp_path, [100] * count)
    options = {"shuffle": True, **ROWS}
    with serving(tmp_path) as store:
        urls = urls_of(store, paths)
        head, state = head_and_state(urls, 2, shard=Shard(0, 2), **options)
        assert any(cache.iterdir()) == indexed
        expected = ids(paths, shard=Shard(0, 2), indexed=indexed, **options)
        assert indexed or ids(urls, shard=Shard(0, 2), **options) == expected
        rest = ids(urls, shard=Shard(0, 2), state=state, **options)
        assert ids(paths, shard=Shard(0, 2), state=state, **options) == rest
        # The other rank was saved before it had seen the files.
        other = json.loads(json.dumps(stream(urls, ID, shard=Shard(1, 2), **options).state_dict()))
        rest = ids(urls, state=[state, other], **options | {"epochs": 1, "steps": None})
        assert sorted(flat(head) + rest) == list(range(100 * count))
