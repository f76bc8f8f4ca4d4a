import io
import struct
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import aiotfrec
from aiotfrec import DecodeError, ImageFeature, TensorFeature
from aiotfrec._format.protos import Tensor

from support import write


def parsed(feature, *values):
    return aiotfrec.parse_example(
        [aiotfrec.encode_example({"x": value}) for value in values], {"x": feature}
    )["x"]


def tensor(dtype, shape, **fields):
    message = Tensor(dtype=dtype, **fields)
    for size in shape:
        message.tensor_shape.dim.add(size=size)
    return message.SerializeToString()


def encoded(image, kind="PNG", **options):
    data = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(data, kind, **options)
    return data.getvalue()


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def test_tensors():
    content = tensor(3, [2, 2], tensor_content=np.arange(4, dtype="i4").tobytes())
    listed = tensor(3, [2, 2], int_val=[7, 8])
    assert parsed(TensorFeature([2, 2], "int32"), content, listed).tolist() == [
        [[0, 1], [2, 3]],
        [[7, 8], [8, 8]],
    ]
    assert parsed(TensorFeature([-1, 2], "int32"), content, tensor(3, [0, 2])).tolist() == [
        [[0, 1], [2, 3]],
        [],
    ]
    assert parsed(TensorFeature([], "bytes"), tensor(7, [], string_val=[b"a\0"])).tolist() == [b"a\0"]
    assert parsed(TensorFeature([], "float16"), tensor(19, [], half_val=[0x3C00])).tolist() == [1.0]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"\xff\xff", "expected a serialized tensor"),
        (tensor(1, [2], tensor_content=bytes(8)), r"expected a tensor of int32 \[-1\], found float32 \[2\]"),
        (tensor(3, [2, 1], tensor_content=bytes(8)), r"found int32 \[2, 1\]"),
        (tensor(3, [2], tensor_content=bytes(7)), "expected 8 bytes"),
        (tensor(3, [2**40], int_val=[1]), "larger than any record"),
        (tensor(3, [2]), "expected 2 values"),
    ],
)
def test_broken_tensors(value, message):
    with pytest.raises(DecodeError, match=message):
        parsed(TensorFeature([-1], "int32"), value)


def test_images_without_a_size_keep_their_own():
    images = [noise(3, 4, 3), noise(3, 4, 3)[::-1]]
    result = parsed(ImageFeature(), *map(encoded, images))
    assert (result.dtype, result.shape) == (object, (2,))
    assert all(
        np.array_equal(got, want) and got.flags.writeable for got, want in zip(result, images, strict=True)
    )


@given(st.lists(st.integers(1, 70), min_size=4, max_size=4), st.sampled_from(["L", "RGB"]))
def test_resizing_gives_pillows_bilinear(sizes, mode):
    image = Image.fromarray(noise(*sizes[:2], 4)).convert(mode)
    across = image.resize((sizes[3], sizes[0]), Image.Resampling.BILINEAR)
    expected = np.asarray(across.resize(sizes[:1:-1], Image.Resampling.BILINEAR)).reshape(*sizes[2:], -1)
    assert np.array_equal(parsed(ImageFeature(tuple(sizes[2:]), mode), encoded(image))[0], expected)


def test_a_jpeg_is_drafted_when_shrinking():
    data = encoded(noise(301, 403, 3), "JPEG")
    with Image.open(io.BytesIO(data)) as image:
        _, box = image.draft(None, (50, 40))
        assert image.size == (101, 76)
        expected = np.asarray(image.resize((50, 40), Image.Resampling.BILINEAR, box))
    assert np.array_equal(parsed(ImageFeature((40, 50)), data)[0], expected)


def test_other_modes_are_converted():
    assert parsed(ImageFeature(mode="L"), encoded(np.array([[0, 256, 65535]], "u2")))[0].ravel().tolist() == [
        0,
        1,
        255,
    ]
    palette = encoded(Image.new("RGB", (1, 1), "red").quantize(), transparency=b"\x80")
    assert parsed(ImageFeature(), palette)[0].tolist() == [[[255, 0, 0]]]


def bomb():
    data = bytearray(encoded(noise(1, 1)))
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"", "expected a PNG or JPEG"),
        (encoded(noise(64, 64, 3))[:2000], "broken"),
        (encoded(noise(64, 64, 3), "JPEG")[:1500], "broken"),
        (bomb(), "50000 x 50000 pixels"),
    ],
    ids=range(4),
)
def test_a_broken_image_names_its_place(tmp_path, value, message):
    rows = [aiotfrec.encode_example({"x": image}) for image in (encoded(noise(4, 4)), value)]
    path = write(tmp_path / "images", rows)
    with pytest.raises(DecodeError, match=message) as caught:
        list(aiotfrec.stream(path, {"x": ImageFeature((2, 2))}))
    assert (caught.value.path, caught.value.record, caught.value.feature) == (str(path), 1, "x")
    assert [
        batch["x"].shape for batch in aiotfrec.stream(path, {"x": ImageFeature((2, 2))}, on_corrupt="skip")
    ] == [(1, 2, 2, 3)]


def test_a_missing_extra_says_what_to_install(monkeypatch):
    for name in ("PIL.JpegImagePlugin", "fsspec"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"aiotfrec\[images\]"):
        aiotfrec.stream("any", {"x": ImageFeature()})
    with pytest.raises(ImportError, match=r"aiotfrec\[remote\]"):
        aiotfrec.count("memory://any")
