"""Folders and globs over what other tools leave behind, as paths and as URLs."""

import struct

import pyarrow as pa
import pytest

import aiotfrec
from aiotfrec._format.framing.sniff import not_a_tfrecord, starts_with_record

from support import COMPRESS, example, flip, framed, head_and_state, header, ids, refused, write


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


def test_a_marker_never_makes_a_silently_empty_stream(root, lay_out):
    lay_out({"_SUCCESS": b""})
    assert ids(refused(f"{root}/*", "only the empty _SUCCESS")) == []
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


def test_a_glob_tells_metadata_from_records_by_content(root, lay_out, tmp_path):
    lay_out({"a": 0, "a.idx": b"0 31\n", "a.index": bytes(9000), "b.json": 1, "c.json": b"{}\n\n", "_d": 2})
    write(tmp_path / "e.idx", [example(3)], "gzip")
    lay_out({"_stats.pb": 9})
    assert ids(refused(f"{root}/*", "also matches _d, b.json, e.idx;")) == [2, 0, 1, 3]
    assert ids(f"{root}/[ac]*") == [0]
    assert ids(f"{root}/*.pb") == [9]
    flip(write(tmp_path / "f.idx", [example(4, 9000), example(5)]), 1)
    assert ids(f"{root}/*.idx", on_corrupt="skip") == [3, 5]
    with pytest.raises(aiotfrec.DataLossError, match="JSON"):
        ids(f"{root}/c*")


def test_names_with_underscores(root, lay_out):
    lay_out({"__local_a-00000-of-00001": 0, "__local_a.json": b"{}", "_old.tfrecord": 1, "b": 2})
    assert ids(refused(root, "passes over _old.tfrecord")) == [0, 2]
    assert ids([root, f"{root}/_old.tfrecord"]) == [0, 2, 1]
    lay_out({"_kept/a": 3, "day=1/a": 4})
    assert ids(refused(f"{root}/*/a", "also matches _kept")) == [3, 4]
    assert ids(f"{root}/_*/a") == [3]


def test_links_give_each_folder_once(tmp_path, lay_out):
    lay_out({"data/v1/x": 1, "data/v2/x": 2, "elsewhere/x": 3})
    for link, target in {"latest": "v2", "more": "../elsewhere", "v1/up": "..", "v2/self": "."}.items():
        (tmp_path / "data" / link).symlink_to(target)
    for pattern in ("**", "**/x", "*/x", "*"):
        assert ids(tmp_path / "data" / pattern) == [3, 1, 2]
    assert ids(tmp_path / "data/**/lat*/x") == [2]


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


@pytest.mark.exhaustive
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
