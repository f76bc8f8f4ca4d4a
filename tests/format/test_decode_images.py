import io

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import aiotfrec
from aiotfrec import DecodeError, ImageFeature, Ragged, decode_images

PIXELS = np.random.default_rng(0).integers(256, size=(2, 4, 6, 3), dtype=np.uint8)
AS_IS = ImageFeature()


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


A, B = map(encoded, PIXELS)


def test_any_shape_and_zeros_for_padding():
    assert np.array_equal(decode_images(A, AS_IS), PIXELS[0])
    expected = np.stack([0 * PIXELS[0], PIXELS[1], PIXELS[0], PIXELS[1]]).reshape(2, 2, 4, 6, 3)
    rows = [[b"", B], [A, B]]
    for values in (rows, np.array(rows, object), np.array(rows)):
        images = decode_images(values, AS_IS)
        assert np.array_equal(images, expected) and images.dtype == np.uint8 and images.flags.writeable
    ragged = decode_images(Ragged(Ragged([A, B], [0, 0, 2]), [0, 2]), AS_IS)
    assert ragged.tolist() == [[[], PIXELS.tolist()]]


@pytest.mark.parametrize("feature", [ImageFeature((3, 2)), ImageFeature((8, 8), "L")])
def test_it_gives_what_a_stream_gives(feature):
    values = [A, encoded(PIXELS[1, :3], "JPEG")]
    batch = aiotfrec.parse_example([aiotfrec.encode_example({"x": x}) for x in values], {"x": feature})
    assert np.array_equal(decode_images(values, feature, np.random.default_rng(0)), batch["x"])


def test_nothing_but_padding():
    assert np.array_equal(decode_images([b""] * 2, ImageFeature((3, 5), "LA")), np.zeros((2, 3, 5, 2)))
    assert decode_images([], ImageFeature((3, 5))).shape == (0, 3, 5, 3)
    assert decode_images([], AS_IS).shape == (0, 0, 0, 3)
    with pytest.raises(ValueError, match="give the feature a size"):
        decode_images([b""], AS_IS)


def test_repeats_are_decoded_once(monkeypatch):
    opened, real = [], PngImagePlugin.PngImageFile
    monkeypatch.setattr(real, "__enter__", lambda image: opened.append(image) or image)
    assert np.array_equal(decode_images([A, B, A, A, B], AS_IS), PIXELS[[0, 1, 0, 0, 1]])
    assert len(opened) == 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (b"text", "^expected a PNG or JPEG"),
        ([A, A[:60]], r"^image \[1\]: the image is broken"),
        ([[A, B], [b"text", A]], r"^image \[1, 0\]: expected a PNG"),
        (Ragged([A, B, b"text"], [0, 1, 1, 3]), r"^image \[2, 1\]: expected a PNG"),
        ([A, encoded(PIXELS[0, :1])], r"^image \[1\]: .*\(4, 6, 3\).*\(1, 6, 3\); give the feature a size"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_located(values, message):
    with pytest.raises(DecodeError, match=message):
        decode_images(values, AS_IS)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="needs an ImageFeature"):
        decode_images(A, (4, 6))
    with pytest.raises(TypeError, match="expected bytes, not str"):
        decode_images(["a.png"], AS_IS)


@pytest.mark.parametrize("size", [None, (4, 6)])
def test_a_broken_image_may_give_zeros(size, caplog):
    feature = ImageFeature(size, normalize=(0.5, 0.5), channels_first=True)
    images = decode_images([A[:60], A, b"", A[:60]], feature, on_corrupt="zeros")
    assert np.array_equal(images[1], decode_images(A, feature)) and images.shape == (4, 3, 4, 6)
    assert not images[[0, 2, 3]].any()
    assert "image [0]: the image is broken" in caplog.text
    with pytest.raises(ValueError, match="'raise' or 'zeros'"):
        decode_images(A, feature, on_corrupt="skip")


@pytest.mark.parametrize(
    "rows",
    [
        {"flat_map": lambda record: {"i": record["i"]}},
        {"filter": lambda batch: batch["i"].row_lengths > 0},
        {},
    ],
)
def test_an_error_in_a_transform_names_the_row_and_the_file(tmp_path, rows):
    files = aiotfrec.write_shards(
        tmp_path / "episodes", [{"i": [A, A[:60] if n == 7 else A]} for n in range(10)]
    )
    options = {"transform": lambda batch: decode_images(batch["i"], ImageFeature()), **rows}
    with pytest.raises(DecodeError, match=r"^image \[(15|7, 1)\]: (.|\n)*episodes-00000") as caught:
        list(aiotfrec.stream(files, {"i": aiotfrec.VarLenFeature("bytes")}, **options))
    assert caught.value.record in (15, 7)
