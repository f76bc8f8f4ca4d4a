"""A `Source`, a `Mix` and the options of row streams, outside `stream`."""

import io
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import aiotfrec
import aiotfrec.arrow
from aiotfrec import DecodeError, FixedLenFeature, Mix, Pack, Source, VarLenFeature
from aiotfrec._spec.sources import PreparedSource
from aiotfrec._tfds.decode import NestingDecoder
from aiotfrec._tfds.layout import Leaf

from support import ID, make_files, write

TABLE = pa.table(
    {
        "age": [31, None, 5, None],
        "id": [0, 1, 2, 3],
        "name": ["a", "b", None, "é"],
        "pair": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "tokens": [[1, 2], None, [], [3, 4, 5]],
    }
)


def nesting_decoder():
    return NestingDecoder([Leaf(("outer", "id"), ID, itemgetter("id"))])


def nested(paths):
    """Return a source with a decoder of its own, as one of TensorFlow Datasets has."""
    return PreparedSource(paths[1:], make_decoder=nesting_decoder)


@pytest.fixture
def paths(tmp_path):
    return aiotfrec.arrow.write(tmp_path / "table", TABLE, num_shards=2)


def read_all(*arguments, **options):
    """Read as native code does, which trusts the schema."""
    table = pa.table(aiotfrec.arrow.read(*arguments, **options))
    table.validate(full=True)
    return table


def test_a_source_keeps_the_table_and_its_own_options_win(paths):
    assert read_all(Source(paths), text=["name"]).equals(TABLE)
    source = Source(paths, features=ID, subset=slice(1, 3))
    assert read_all(source, {"age": VarLenFeature("int64")}).to_pydict() == {"id": [1, 2]}
    assert read_all(iter(paths), text=["name"]).equals(TABLE)


@pytest.mark.parametrize("in_source", [False, True])
def test_a_filter_sees_the_batches_of_stream_and_the_table_keeps_its_nulls(paths, in_source):
    def keep(batch):
        assert list(batch) == TABLE.column_names
        assert isinstance(batch["age"], aiotfrec.Ragged)
        return batch["pair"][:, 0] != 4

    files, options = (Source(paths, filter=keep), {}) if in_source else (paths, {"filter": keep})
    assert read_all(files, text=["name"], **options).equals(TABLE.take([0, 1, 3]))


def test_a_filter_sees_padding_that_the_table_lacks(paths):
    features = {"tokens": aiotfrec.FixedLenSequenceFeature([], "int64", allow_missing=True)}
    table = read_all(paths, features, filter=lambda batch: batch["tokens"].sum(axis=1) > 0)
    assert table.to_pydict() == {"tokens": [[1, 2], [3, 4, 5]]}


def test_a_record_that_only_the_table_refuses_is_skipped_whole(tmp_path):
    rows = [{"id": n, "name": b"\xff" if n == 1 else b"a"} for n in range(4)]
    path = write(tmp_path / "a", map(aiotfrec.encode_example, rows))
    options = {"text": ["name"], "filter": lambda batch: batch["id"] != 2}
    assert read_all(path, on_corrupt="skip", **options)["id"].to_pylist() == [0, 3]
    with pytest.raises(DecodeError, match="record 1"):
        aiotfrec.arrow.read(path, **options).read_all()


@pytest.mark.parametrize("keep", [None, lambda batch: batch["id"] >= 0], ids=["records", "rows"])
def test_origin_and_padding(paths, keep):
    table = read_all(
        paths, text=["name"], filter=keep, origin=True, pad_remainder=True, batch_size=3, steps=3
    )
    assert table["_mask"].to_pylist() == [True] * 4 + [False] * 5
    assert table["_file"].to_pylist() == [paths[0]] * 2 + [paths[1]] * 2 + [""] * 5
    assert table["_record"].to_pylist()[:4] == [0, 1, 0, 1]
    assert table.select(TABLE.column_names)[:4].equals(TABLE)


def test_origin_refuses_a_column_that_exists(tmp_path):
    paths = aiotfrec.arrow.write(tmp_path / "table", pa.table({"_record": [7]}))
    with pytest.raises(ValueError, match="'_record'"):
        aiotfrec.arrow.read(paths, origin=True)


def test_padded_images_of_their_own_sizes_are_empty(tmp_path):
    Image.new("L", (2, 1), 9).save(png := io.BytesIO(), "PNG")
    path = write(tmp_path / "a", [aiotfrec.encode_example({"image": png.getvalue()})])
    features = {"image": aiotfrec.ImageFeature(mode="L")}
    table = read_all(path, features, pad_remainder=True, batch_size=2, steps=2)
    assert table["image"].to_pylist() == [[[[9], [9]]], [], [], []]


def test_a_mix_has_the_rows_of_stream_with_nulls(paths):
    odd = Source(paths, filter=lambda batch: batch["id"] % 2 == 1)
    mix = Mix({"all": Source(paths, 2), "odd": odd, "paused": Source("absent", 0)})
    (batch,) = aiotfrec.stream(mix, origin=True, shuffle=True)
    table = read_all(mix, text=["name"], origin=True, shuffle=True)
    assert table["_source"].to_pylist() == batch["_source"].tolist()
    assert table.select(TABLE.column_names).equals(TABLE.take(batch["id"]))


def test_flat_map_gives_nested_columns_by_their_paths(paths):
    def expand(record):
        lists = [[0.5]] * 2 if record["id"] == 0 else [[], []]
        return {"step": {"value": record["pair"], "word": [b"x", b"y"]}, "note": ["a", "b"], "lists": lists}

    assert read_all(paths, flat_map=expand, text=["step/word"], batch_size=2).to_pydict() == {
        "step/value": list(range(8)),
        "step/word": ["x", "y"] * 4,
        "note": ["a", "b"] * 4,
        "lists": [[0.5]] * 2 + [[]] * 6,
    }
    with pytest.raises(ValueError, match="text names 'step/value'"):
        aiotfrec.arrow.read(paths, flat_map=expand, text=["step/value"])
    with pytest.raises(ValueError, match="'word' is not UTF-8"):
        aiotfrec.arrow.read(paths, flat_map=lambda _: {"word": [b"\xff"]}, text=["word"])


def test_pack(paths):
    options = {"features": {"tokens": VarLenFeature("int64")}, "pack": Pack(5)}
    (batch,) = aiotfrec.stream(paths, **options)
    assert read_all(paths, **options).to_pydict() == {name: rows.tolist() for name, rows in batch.items()}


def test_no_rows_make_a_valid_reader(paths):
    table = read_all(paths, text=["name"], filter=lambda batch: np.zeros(len(batch["id"]), bool))
    assert table.equals(TABLE[:0])
    assert read_all(paths, flat_map=lambda _: None).num_rows == 0
    assert aiotfrec.arrow.read(paths, flat_map=lambda _: None).read_all().num_rows == 0
    table = read_all(nested(paths), steps=0, origin=True)
    assert table.schema == read_all(nested(paths), origin=True).schema


def test_a_source_with_its_own_decoder(paths):
    assert read_all(nested(paths)).to_pydict() == {"outer/id": [2, 3]}
    with aiotfrec.open_indexed(nested(paths)) as data:
        assert data.take([1, 0])["outer"]["id"].tolist() == [3, 2]


def test_open_indexed_counts_within_a_subset(tmp_path):
    files = make_files(tmp_path, [5, 5], compression="gzip")
    source = Source(files, features={"id": FixedLenFeature([1], "int64")}, subset=slice(3, None, 2))
    with aiotfrec.open_indexed(source, ID) as data:
        assert len(data) == 4
        assert data.take([0, -1, 1])["id"].tolist() == [[3], [9], [5]]
        with pytest.raises(IndexError, match="4 records"):
            data.take([4])
    with pytest.raises(aiotfrec.DataLossError):
        len(aiotfrec.open_indexed(Source(files, compression="none")))


@pytest.mark.parametrize("field", ["filter", "flat_map"])
def test_open_indexed_names_the_field_that_it_refuses(field):
    with pytest.raises(ValueError, match=f"the {field} of a Source"):
        aiotfrec.open_indexed(Source("a", **{field: len}))


async def test_count_and_infer_features_take_a_plain_source(tmp_path):
    files = make_files(tmp_path, [5, 5], compression="gzip")
    source = Source(files, subset=slice(3, None, 2))
    assert aiotfrec.count(Source(files)) == 10
    assert aiotfrec.count(source) == await aiotfrec.acount(source) == 4
    assert (
        aiotfrec.infer_features(source)
        == await aiotfrec.ainfer_features(source)
        == aiotfrec.infer_features(files)
    )
    with pytest.raises(aiotfrec.DataLossError):
        aiotfrec.count(Source(files, compression="none"))


def test_refusals_name_the_cure():
    source = Source("a")
    for function in (aiotfrec.count, aiotfrec.infer_features):
        with pytest.raises(ValueError, match="takes no Mix"):
            function(Mix({"a": source}))
        with pytest.raises(ValueError, match="cannot apply the filter"):
            function(Source("a", filter=len))
    with pytest.raises(ValueError, match=r"pass source\.files"):
        Source(source)
    for files in ([source], ["a", source], {"a": source}):
        with pytest.raises(ValueError, match=r"pass aiotfrec\.Mix"):
            aiotfrec.stream(files)
    with pytest.raises(ValueError, match="takes no Mix"):
        aiotfrec.open_indexed(Mix({"a": source}))
