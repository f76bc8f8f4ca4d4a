import json
import shutil

import pytest

from aiotfrec import Shard, Shuffle, stream

from support import ID, batches, example, flat, head_and_state, ids, make_files, write

OPTIONS = {"batch_size": 3, "shuffle": True, "indexed": True}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "data").mkdir()
    return make_files(tmp_path / "data", [10, 10, 10])


def test_the_data_may_move(files, tmp_path):
    whole, (head, state) = batches(files, **OPTIONS), head_and_state(files, 4, **OPTIONS)
    shutil.move(tmp_path / "data", tmp_path / "elsewhere")
    assert head + batches(tmp_path / "elsewhere", state=state, **OPTIONS) == whole


@pytest.mark.parametrize("indexed", [False, True])
def test_other_options_may_change(files, indexed):
    options = OPTIONS | {"indexed": indexed}
    head, state = head_and_state(files, 4, **options)
    source = stream(files, ID, state=state, **options | {"batch_size": 7, "epochs": 2, "steps": 8})
    assert (source.epoch, source.step) == (0, 3)
    tail = [batch["id"].tolist() for batch in source]
    assert (source.epoch, source.step) == (1, 7)
    assert flat(head + tail) == ids(files, epochs=2, **options)[:37]
    assert batches(files, state=source.state_dict(), steps=8, epochs=2, **options) == []


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("taken", [0, 4, 10])
def test_an_old_state_from_a_later_first_epoch_never_ends_in_silence(files, indexed, taken):
    options = OPTIONS | {"indexed": indexed}
    head, state = head_and_state(files, taken, first_epoch=5, **options)
    assert state.pop("first_epoch") == 5
    state["version"] = 1
    with pytest.raises(ValueError, match=r"in epoch 5.*first_epoch"):
        stream(files, ID, state=state, **options)
    whole = batches(files, first_epoch=5, **options)
    for run in ({"first_epoch": 5}, {"epochs": 6}, {"epochs": None, "steps": 10}):
        assert head + batches(files, state=state, **options | run) == whole
    assert batches(files, state=state, first_epoch=2, **options) == []  # That is asked for in so many words.


@pytest.mark.parametrize(
    "change",
    [
        {"shuffle": False},
        {"shuffle": Shuffle(1)},
        {"shuffle": Shuffle(run_bytes=1 << 20)},
        {"indexed": False},
        {"subset": slice(5)},
        {"shard": Shard(0, 2, False)},
    ],
)
def test_another_order_is_named(files, change):
    state = head_and_state(files, 1, **OPTIONS)[1]
    with pytest.raises(ValueError, match="the state is for " + next(iter(change)).replace("shard", "even")):
        stream(files, ID, state=state, **OPTIONS | change)


def test_other_files_are_named(files):
    state = head_and_state(files, 1, **OPTIONS)[1]

    def refused(paths, message):
        with pytest.raises(ValueError, match=message):
            batches(paths, state=state, **OPTIONS)

    refused(files[:2], "for 3 files, but the stream has 2")
    refused(files[::-1], "name .* of part-002")
    size = files[1].stat().st_size
    write(files[1], [example(1)])
    refused(files, "size of part-001")
    write(files[1], [bytes(size - 16)])
    refused(files, "for 30 records, but the index has 21")


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"version": 4},
        {"first_epoch": -1},
        {"position": {}},
        {"step": -1},
        {"files": 3},
        {"order": 1},
    ],
)
def test_a_damaged_state_is_refused(files, change):
    with pytest.raises(ValueError, match="the state"):
        stream(files, ID, state=head_and_state(files, 1)[1] | change)


@pytest.mark.parametrize("options", [{"shuffle": Shuffle(window_bytes=3000)}, {"shard": Shard(700, 1024)}])
def test_a_state_is_small(tmp_path, options):
    state = head_and_state(make_files(tmp_path, [4] * 600), 1, **options)[1]
    assert len(json.dumps(state)) < 4000


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Shard(0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, Shard(2, 4)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, Shard(1, 2)),
        ({"WORLD_SIZE": "2"}, None),
        ({"RANK": "2", "WORLD_SIZE": "2"}, None),
    ],
)
def test_shard_from_env(monkeypatch, variables, expected):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_NTASKS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    if expected:
        assert Shard.from_env() == expected
    else:
        with pytest.raises(ValueError, match=r"(?i)world_size"):
            Shard.from_env()
