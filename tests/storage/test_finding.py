"""Folders and globs over what other tools leave behind, as paths and as URLs."""

import os
import pickle
import struct

import pyarrow as pa
import pytest

import aiotfrec
from aiotfrec._format.framing.sniff import not_a_tfrecord, starts_with_record
from aiotfrec._spec.stream_spec import StreamSpec
from aiotfrec._stream import Stream

from support import COMPRESS, example, flip, framed, head_and_state, header, ids, write


@pytest.fixture(params=["", "local://"])
def root(request, tmp_path):
    return f"{request.param}{tmp_path}"


@pytest.fixture
def lay_out(tmp_path):
    def make(contents):
        """A number stands for a file with that one record."""
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else framed(example(content))
            (tmp_path / name).write_bytes(COMPRESS["gzip" if name.endswith(".gz") else "none"](data))

    return make


@pytest.fixture
def warned(caplog):
    return lambda: [text for text in caplog.messages if "portable" not in text]


@pytest.mark.parametrize("pattern", ["*", "*/", "*/*", "**", "**/part-*"])
@pytest.mark.parametrize("marker", [b"", b'{"committer": "magic"}'])
def test_partitions_are_read_without_work_folders(root, lay_out, warned, pattern, marker):
    lay_out({"day=1/part-0": 0, "day=2/part-0": 1, "_SUCCESS": marker, "day=1/.part-0.crc": b"crc\0\0\0\2\0"})
    lay_out({f"{work}/part-0": 9 for work in ("_temporary", "_temporary/0", ".staging", "beam-temp-a-1")})
    assert ids(f"{root}/{pattern}") == [0, 1]
    assert not warned()


@pytest.mark.parametrize("pattern", ["_temporary", "_temporary/**", "**/_temporary/*", "_temp*/*"])
def test_a_work_folder_can_be_asked_for(root, lay_out, pattern):
    lay_out({"part-0": 0, "_temporary/part-0": 1})
    assert ids(f"{root}/{pattern}") == [1]


def test_a_marker_never_makes_a_silently_empty_stream(root, lay_out, warned):
    lay_out({"_SUCCESS": b""})
    assert ids(f"{root}/*") == []
    assert "only the empty _SUCCESS" in warned()[0]
    lay_out({"year=1/day=1/part-0": 0, "year=1_$folder$": b""})
    with pytest.raises(FileNotFoundError, match="day=1"):
        ids(f"{root}/*")


def test_empty_shards_beside_a_folder_are_an_empty_data_set(root, lay_out):
    lay_out({"part-0": b"", "logs/run.log": b"text"})
    assert ids(f"{root}/*") == []


def test_states_still_count_empty_matches(root, lay_out):
    lay_out({"_SUCCESS": b"", "a": 0, "a.idx": b"", "b": 1})
    _, state = head_and_state([f"{root}/{name}" for name in ("_SUCCESS", "a", "a.idx", "b")], 1, batch_size=1)
    assert ids(f"{root}/*", state=state, batch_size=1) == [1]


def test_a_glob_tells_metadata_from_records_by_content(root, lay_out, tmp_path, warned):
    lay_out({"a": 0, "a.idx": b"0 31\n", "a.index": bytes(9000), "b.json": 1, "c.json": b"{}\n\n", "_d": 2})
    write(tmp_path / "e.idx", [example(3)], "gzip")
    lay_out({"_stats.pb": 9})
    assert ids(f"{root}/*") == [2, 0, 1, 3]
    assert "also reads _d, b.json, e.idx" in warned()[0]
    assert ids(f"{root}/*.pb") == [9]
    flip(write(tmp_path / "f.idx", [example(4, 9000), example(5)]), 1)
    assert ids(f"{root}/*.idx", on_corrupt="skip") == [3, 5]
    with pytest.raises(aiotfrec.DataLossError, match="JSON"):
        ids(f"{root}/c*")


def test_names_with_underscores(root, lay_out, warned):
    lay_out({"__local_a-00000-of-00001": 0, "__local_a.json": b"{}", "_old.tfrecord": 1, "b": 2})
    assert ids(root) == [0, 2]
    lay_out({"_kept/a": 3, "day=1/a": 4})
    assert ids(f"{root}/*/a") == [3, 4]
    assert ids(f"{root}/[bd]*") == [2]
    for text, expected in zip(warned(), ["over _old.tfrecord", "reads _kept", "over day=1"], strict=True):
        assert expected in text


def test_links_give_each_folder_once(tmp_path, lay_out):
    lay_out({"data/v1/x": 1, "data/v2/x": 2, "elsewhere/x": 3})
    for link, target in {"latest": "v2", "more": "../elsewhere", "v1/up": "..", "v2/self": "."}.items():
        (tmp_path / "data" / link).symlink_to(target)
    for pattern in ("**", "**/x", "*/x", "*"):
        assert ids(tmp_path / "data" / pattern) == [3, 1, 2]
    assert ids(tmp_path / "data/**/lat*/x") == [2]


@pytest.mark.parametrize(
    "names",
    [
        ["t-00000-of-00001", "t-00000-of-00002", "t-00001-of-00002"],
        ["t-00000-of-00001.tfrecord", "t-00000-of-00001.tfrecord.gz"],
        ["t-00000-of-00001.tfrecord", "t.tfrecord-00000-of-00001"],
        ["a.tfrecord", "a.tfrecord.gz", "b.tfrecord", "b.tfrecord.gz"],
    ],
)
def test_duplicates_are_read_with_one_warning(root, lay_out, warned, names):
    lay_out({name: number for number, name in enumerate(names)})
    for count, files in enumerate([root, f"{root}/*", [f"{root}/{name}" for name in names]], 1):
        assert ids(files, epochs=2) == list(range(len(names))) * 2
        assert ["versions of the same data" in text for text in warned()] == [True] * count


def test_different_sets_are_no_duplicates(root, lay_out, warned):
    names = [
        "a-0-of-1",
        "b-0-of-1",
        "c-0-of-1.images",
        "c-0-of-1.labels",
        "d/a-0-of-1",
        "e-0-of-2",
        "e-1-of-2",
    ]
    lay_out(dict.fromkeys(names, 0))
    assert len(ids([f"{root}/**", f"{root}/a-0-of-1"])) == 8
    assert len(ids([f"{root}/e-0*", f"{root}/e-1*"])) == 2
    assert not warned()


def test_a_list_may_choose_shards_but_hears_of_absent_ones(root, lay_out, tmp_path, warned):
    lay_out({f"t_{number}-of-3": number for number in range(3)})
    chosen = [f"{root}/t_0-of-3", f"{root}/t_2-of-3"]
    assert (ids(chosen), warned()) == ([0, 2], [])
    os.unlink(tmp_path / "t_1-of-3")
    assert ids(chosen) == ids(root) == [0, 2]
    assert [text.endswith(": t_1-of-3") for text in warned()] == [True, True]


def test_the_passes_of_an_adapter_warn_once(root, lay_out, warned):
    lay_out({"t-0-of-2": 0})
    spec = StreamSpec(root, None, None, {})
    for epoch in range(3):
        assert len(list(Stream(spec.replace(first_epoch=epoch)))) == 1
        spec = pickle.loads(pickle.dumps(spec))
    assert len(warned()) == 1


def test_the_splits_of_a_tfds_folder(root, lay_out, warned):
    lay_out({"toy-train.tfrecord-00000-of-00001": 0, "toy-validation.tfrecord-00000-of-00001": 1})
    assert ids(root) == [0, 1]
    lay_out({"dataset_info.json": b'{"name": "toy"}'})
    assert (ids(f"{root}/*train*"), warned()) == ([0], [])
    assert ids(root) == ids(f"{root}/*") == [0, 1]
    assert [f"aiotfrec.tfds.stream({root!r}, split)" in text for text in warned()] == [True, True]


def test_a_dict_of_weights(root, lay_out, warned):
    lay_out({"a": 0, "b": 1})
    assert ids({f"{root}/b": 0.9, f"{root}/a": 0.1}, epochs=2) == [1, 0, 1, 0]
    assert ["aiotfrec.Mix" in text for text in warned()] == [True]


@pytest.mark.parametrize("payloads", [[b""], [example(n) for n in range(9000)], [bytes(range(256)) * 9]])
def test_snappy_and_lz4_are_named(tmp_path, payloads):
    data = framed(*payloads)
    snappy, lz4, lz4_frame = (
        pa.compress(data, codec, asbytes=True) for codec in ("snappy", "lz4_raw", "lz4")
    )
    forms = {
        "Snappy data in Hadoop": struct.pack(">II", len(data), len(snappy)) + snappy,
        "Snappy data in TensorFlow": struct.pack(">I", len(snappy)) + snappy,
        "Snappy data, so": b"\xff\x06\x00\x00sNaPpY\x00" + (len(snappy) + 4).to_bytes(3, "little") + snappy,
        "LZ4 data in Hadoop": struct.pack(">II", len(data), len(lz4)) + lz4,
        "LZ4 data, so": lz4_frame,
    }
    for name, content in forms.items():
        (tmp_path / "data").write_bytes(content)
        with pytest.raises(aiotfrec.DataLossError, match=name):
            ids(tmp_path)


def test_a_damaged_header_is_not_taken_for_a_codec():
    for length in (*range(300), *range(512, 1 << 17, 256)):
        for bit in range(64):
            head = bytearray(header(length) + example(1, 500))
            head[bit // 8] ^= 1 << bit % 8
            assert "block form" not in not_a_tfrecord(bytes(head)), (length, bit)


@pytest.mark.parametrize("compress", COMPRESS.values())
def test_what_counts_as_a_tfrecord_file(compress):
    heads = [b"", framed(b"a"), b"a,b\n", b"a line of plain text\n"]
    assert [starts_with_record(compress(head)) for head in heads] == [True, True, False, False]
