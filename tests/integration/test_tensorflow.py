"""TensorFlow as the oracle."""

import asyncio
import json
import random

import numpy as np
import pytest
from PIL import Image

import aiotfrec
from aiotfrec import DecodeError, FixedLenFeature, Ragged
from aiotfrec._format.decode import decoder as decode

import conformance
from pictures import encoded
from servers import TOOLS
from support import flat, python, settle


@pytest.fixture(params=["native", "portable"])
def engine(request, monkeypatch):
    monkeypatch.setitem(decode._ENGINES, aiotfrec.backend, decode._ENGINES[request.param])


@pytest.fixture(scope="module")
def another_seed(tf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    python(TOOLS / "conformance_cases/generate.py", "--out", folder, "--seed", 20261)
    return folder


def test_conformance_cases_of_another_seed(another_seed, engine):
    for case in conformance.load(another_seed, "parse"):
        conformance.check_parsing(case)
    cases = conformance.load(another_seed, "framing")
    for case in cases:
        conformance.check_framing(another_seed, case)
    for case in conformance.skippable(cases):
        if not case["compression"]:
            conformance.check_skipping(another_seed, case)


def leaves(column):
    while isinstance(column, Ragged):
        column = column.values
    return column.reshape(-1)


def same(ours, theirs):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    return ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "fc")


def test_real_files(public_files, tf, engine):
    for item in json.loads((public_files / "manifest.json").read_text()):
        path = str(public_files / item["path"])
        theirs = list(
            tf.data.TFRecordDataset(path, "GZIP" * (item["compression"] == "gzip")).as_numpy_iterator()
        )
        assert flat(aiotfrec.records(path)) == theirs
        assert aiotfrec.count(path) == item["records"]
        if item["payload"] == "other":
            with pytest.raises(DecodeError, match=r"records\(\)"):
                list(aiotfrec.stream(path))
            continue

        (batch,), schema = aiotfrec.stream(path, batch_size=len(theirs)), aiotfrec.infer_features(path)
        messages = list(map(tf.train.SequenceExample.FromString, theirs))
        assert set(schema.features) == {key for message in messages for key in message.context.feature}
        assert set(schema.sequence_features) == {
            key for message in messages for key in message.feature_lists.feature_list
        }
        context, lists = (
            {
                name: tf.io.RaggedFeature(tf.string if f.dtype == object else f.dtype)
                for name, f in features.items()
            }
            for features in (schema.features, schema.sequence_features)
        )
        expected = tf.io.parse_example(theirs, context) if context else {}
        expected |= tf.io.parse_sequence_example(theirs, {}, lists)[1] if lists else {}
        for name, rows in expected.items():
            column = batch[name]
            if key := getattr(schema.sequence_features.get(name), "lengths_key", None):
                assert batch[key].tolist() == rows.row_lengths().numpy().tolist()
                column = column[np.arange(column.shape[1]) < batch[key][:, None]]
            elif isinstance(column, Ragged):
                assert column.row_splits.tolist() == rows.row_splits.numpy().tolist()
            assert same(leaves(column), rows.flat_values.numpy()), (path, name)


def test_inspect_on_every_real_file_and_folder(public_files, capsys):
    from aiotfrec._cli import _run

    manifest = json.loads((public_files / "manifest.json").read_text())
    payloads = {"example": "Example", "sequence_example": "SequenceExample", "other": "other"}
    targets = {public_files / item["path"]: payloads[item["payload"]] for item in manifest}
    for target in [*targets, *sorted({path.parent for path in targets})]:
        assert _run(["inspect", str(target)]) == 0
        capsys.readouterr()
        assert _run(["inspect", "--json", str(target)]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["payload"] == targets.get(target, report["payload"])
        exec(report["snippet"], pasted := {})
        assert list(pasted["batches"])


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tensorflow_reads_what_we_write(tf, tmp_path, compression):
    rows = [{"i": [n, -(2**63)], "f": np.full(2, n / 3), "s": "é" * n} for n in range(2000)]
    paths = aiotfrec.write_shards(tmp_path / "data", rows, 3, compression=compression)
    with aiotfrec.TFRecordWriter(tmp_path / "flushed", compression) as writer:
        writer.write(tf.train.Example.FromString(aiotfrec.encode_example(rows[0])))
        writer.flush()
        writer.write(aiotfrec.encode_sequence_example(rows[1], {"steps": [[1], [2]]}))
    paths += [writer.path, *aiotfrec.write_shards(tmp_path / "empty", [], compression=compression)]
    spec = {
        "i": tf.io.FixedLenFeature([2], tf.int64),
        "f": tf.io.FixedLenFeature([2], tf.float32),
        "s": tf.io.FixedLenFeature([], tf.string),
    }
    (records,) = tf.data.TFRecordDataset(paths, compression).batch(9999)
    theirs, (ours,) = tf.io.parse_example(records, spec), aiotfrec.stream(paths, spec, batch_size=9999)
    assert theirs["i"].numpy().tolist() == [row["i"] for row in rows + rows[:2]]
    assert all(same(ours[name], theirs[name]) for name in spec)


def test_their_feature_objects(tf):
    records = [aiotfrec.encode_example({"v": [1, 2, 3], "s": [0.5, 1.5]}), b""]
    spec = {
        "v": tf.io.VarLenFeature(tf.int64),
        "s": tf.io.FixedLenSequenceFeature(tf.TensorShape([2]), tf.float32, True, -1.0),
        "d": tf.io.FixedLenFeature((), tf.string, tf.constant("none")),
    }
    ours, theirs = aiotfrec.parse_example(records, spec), tf.io.parse_example(records, spec)
    assert all(
        map(same, ours["v"].to_sparse(), (theirs["v"].indices, theirs["v"].values, theirs["v"].dense_shape))
    )
    assert same(ours["s"], theirs["s"]) and same(ours["d"], theirs["d"])
    assert FixedLenFeature([], tf.uint8) == FixedLenFeature([], "uint8")


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
)
def test_serialized_tensors(tf, dtype):
    array = (np.arange(6).reshape(2, 3) * (7 + 1j if dtype[0] == "c" else 7)).astype(dtype)
    for value in (array, array[1, 1]):
        forms = [tf.io.serialize_tensor(value).numpy(), tf.make_tensor_proto(value).SerializeToString()]
        records = [aiotfrec.encode_example({"x": form}) for form in forms]
        assert same(
            aiotfrec.parse_example(records, {"x": aiotfrec.TensorFeature(value.shape, dtype)})["x"],
            [value] * 2,
        )


@pytest.mark.parametrize("imports", ["aiotfrec, tensorflow", "tensorflow, aiotfrec"])
def test_importing_beside_tensorflow(tf, imports):
    code = (
        f"import {imports}; print(tensorflow.train.Example.FromString(aiotfrec.encode_example({{'a': 7}})))"
    )
    assert "value: 7" in python("-c", code).stdout


@pytest.mark.parametrize("reserve", [None, 3])
@pytest.mark.parametrize("seed", range(6))
async def test_queue_scripts_give_tf1s_results(tf, seed, reserve):
    """Each script runs until an operation blocks; TF1 loses that one's items, and we don't."""
    v1, rng, size, closed = tf.compat.v1, random.Random(seed), 0, False
    ours = aiotfrec.FIFOQueue(8) if reserve is None else aiotfrec.RandomShuffleQueue(8, reserve)
    with v1.Graph().as_default(), v1.Session() as session:
        theirs = (
            v1.FIFOQueue(8, tf.int32, [()])
            if reserve is None
            else v1.RandomShuffleQueue(8, reserve, tf.int32, [()])
        )
        errors = {
            tf.errors.OutOfRangeError: aiotfrec.OutOfRangeError,
            tf.errors.CancelledError: aiotfrec.QueueClosedError,
            tf.errors.DeadlineExceededError: "blocks",
        }
        for step in range(40):
            if step == 25 and seed % 2:
                session.run(theirs.close()), ours.close()
                closed = True
            name, count = rng.choice(["enqueue_many", "dequeue_many", "dequeue_up_to"]), rng.randint(1, 5)
            giving = name == "enqueue_many"
            blocks = not closed and (size + count > 8 if giving else size - count < (reserve or 0))
            if blocks and step < 30:
                continue
            argument = list(range(step * 10, step * 10 + count)) if giving else count
            try:
                operation = getattr(theirs, name)((argument,) if giving else argument)
                result = session.run(
                    operation, options=v1.RunOptions(timeout_in_ms=300 if blocks else 20_000)
                )
                expected = None if giving else result.tolist()
            except tuple(errors) as error:
                expected = errors[type(error)]
            task = asyncio.create_task(getattr(ours, name)(argument))
            await settle()
            if task.cancel():
                assert expected == "blocks"
                return
            got = type(task.exception()) if task.exception() else task.result()
            assert len(got) == len(expected) if reserve and isinstance(got, list) else got == expected
            size = ours.size()
            assert size == session.run(theirs.size())


def images_that_pillow_reads_otherwise():
    pixels = np.random.default_rng(0).integers(1, 255, (8, 9, 4), np.uint8)
    inks = encoded(Image.frombytes("CMYK", (9, 8), pixels.tobytes()), "JPEG", quality=100)
    marker, indexed = inks.index(b"\xff\xee"), Image.fromarray(pixels[..., :3]).quantize(4)
    return {
        "CMYK": (inks, "RGB"),
        "CMYK without Adobe's marker": (inks[:marker] + inks[marker + 16 :], "RGB"),
        "a transparent GIF": (encoded(indexed, "GIF", transparency=2), "RGB"),
        "a transparent PNG": (encoded(indexed, transparency=2), "RGBA"),
        "a BMP with alpha": (encoded(pixels, "BMP"), "RGBA"),
        "a BMP without": (encoded(pixels[..., :3], "BMP"), "RGBA"),
        "one bit": (encoded(pixels[..., 0] > 99), "L"),
    }


@pytest.mark.parametrize("case", images_that_pillow_reads_otherwise())
def test_images_have_tensorflows_pixels(tf, case):
    value, mode = images_that_pillow_reads_otherwise()[case]
    if "CMYK" in case:
        theirs = tf.io.decode_jpeg(value, 3, dct_method="INTEGER_ACCURATE")
    else:
        theirs = tf.io.decode_image(value, len(mode), expand_animations=False)
    ours = aiotfrec.decode_images(value, aiotfrec.ImageFeature(mode=mode))
    assert np.abs(ours.astype(int) - theirs.numpy()).max() <= ("CMYK" in case)


def test_tensors_of_bfloat16(tf, need, tmp_path):
    torch, values = need.module("torch"), tf.constant([[1.5, -2, 3e38]], tf.bfloat16)
    listed = tf.make_tensor_proto(1.5, tf.bfloat16, [1, 3]).SerializeToString()
    files = aiotfrec.write_shards(
        tmp_path / "t", [{"x": tf.io.serialize_tensor(values).numpy()}, {"x": listed}]
    )
    for dtype in (need.module("ml_dtypes").bfloat16, tf.bfloat16, "bfloat16"):
        features = {"x": aiotfrec.TensorFeature([1, 3], dtype)}
        (batch,) = aiotfrec.stream(files, features, shuffle=False, pad_remainder=True, batch_size=3)
        assert same(batch["x"], tf.stack([values, 0 * values + 1.5, 0 * values * 0]).numpy())
    (tensors,) = aiotfrec.torch.TFRecordLoader(files, features, filter=lambda batch: batch["x"][:, 0, 1] < 0)
    assert (tensors["x"].dtype, tensors["x"][0, 0, :2].tolist()) == (torch.bfloat16, [1.5, -2])
    assert "TensorFeature([1, 3], 'bfloat16')" in python("-m", "aiotfrec", "inspect", *files).stdout
