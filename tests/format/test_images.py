"""Crops, flips, modes and formats. `make test` runs these with libjpeg-turbo, and with Pillow alone."""

import dataclasses
import io
import json
import random
import struct

import numpy as np
import pytest
from PIL import Image

import aiotfrec
from aiotfrec import CenterCrop, DecodeError, ImageFeature, RandomCrop, Shard, Shuffle, decode_images
from aiotfrec._format.images import codec as image_codec
from aiotfrec._format.images.crops import DRAWS, boxes_of

from pictures import JPEG_KINDS, coordinates, damaged, encoded, jpeg, scene
from support import ID, ROOT, python

TRAINING = {"crop": RandomCrop(), "flip": True}


def decode(value, *arguments, seed=0, **options):
    return decode_images(value, ImageFeature(*arguments, **options), np.random.default_rng(seed))


@pytest.fixture
def pillow_alone(monkeypatch):
    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(image_codec, "turbo", None)
            return function(*arguments, **options)

    return call


@pytest.mark.parametrize("kind", JPEG_KINDS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (2, 3), (17, 16), (33, 70), (375, 500), (601, 803)])
def test_a_crop_is_pillows_of_the_same_box(kind, shape, pillow_alone):
    value = jpeg(scene(*shape), kind)
    for seed, size in enumerate([(1, 1), (8, 8), (24, 40), (64, 64), (224, 224)]):
        for options in (TRAINING, {"crop": CenterCrop()}):
            feature, draws = ImageFeature(size, **options), np.random.default_rng(seed).random((1, DRAWS))
            left, top, width, height, _, mirrored = boxes_of(feature, np.array([shape[::-1]]), draws)[0]
            cut = Image.open(io.BytesIO(value)).convert("RGB").crop((left, top, left + width, top + height))
            expected = np.asarray(cut.resize(size[::-1], Image.Resampling.BILINEAR), int)[
                :, :: 1 - 2 * mirrored
            ]
            found = decode(value, size, seed=seed, **options)
            assert np.abs(found - expected).mean() < 2
            assert np.array_equal(found, pillow_alone(decode, value, size, seed=seed, **options))


@pytest.mark.parametrize("kind", JPEG_KINDS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_plain_resize_is_that_of_pillows_draft(kind, mode):
    value = jpeg(scene(131, 203), kind)
    for size in [(131, 203), (66, 102), (65, 101), (30, 50), (9, 9), (200, 300)]:
        image = Image.open(io.BytesIO(value))
        _, _, right, bottom = image.draft(None, size[::-1])[1]
        image = image.convert(mode).resize((size[1], image.height), 2, (0, 0, right, image.height))
        expected = np.asarray(image.resize(size[::-1], 2, (0, 0, size[1], bottom)))
        assert np.array_equal(decode(value, size, mode), expected.reshape(*size, -1))


@pytest.mark.parametrize("luma", [0x12, 0x14, 0x24, 0x41, 0x42, 0x31])
def test_rare_subsamplings_crop_alike(luma, pillow_alone):
    """Pillow cannot write them, but an RGB file's blocks share their tables, and can be declared anew."""
    across, down = divmod(luma, 16)
    value = bytearray(jpeg(scene(8, 8 * 48 * (across * down + 2)), "RGB"))
    frame = value.index(b"\xff\xc0")
    value[frame + 5 : frame + 9] = struct.pack(">HH", 8 * down * 12, 8 * across * 12)
    value[frame + 11] = luma
    for size in [(8, 8), (70, 70)]:
        arguments = [bytes(value)] * 30, size
        assert np.array_equal(decode(*arguments, **TRAINING), pillow_alone(decode, *arguments, **TRAINING))


def test_both_decoders_refuse_the_same_files(pillow_alone):
    def outcome(value):
        try:
            return decode(value, (4, 4), crop=CenterCrop(0.2)).shape
        except DecodeError as error:
            return str(error)

    rng, refused = random.Random(0), 0
    for kind in JPEG_KINDS:
        value = jpeg(scene(48, 40), kind, exif=Image.Exif(), dpi=(72, 72))
        for length in (len(value) - 1, len(value) - 2, len(value) - 20):  # All far below the crop.
            assert "broken" in outcome(value[:length])
        for bad in (damaged(value, rng) for _ in range(60)):
            found = outcome(bad)
            assert found == pillow_alone(outcome, bad)
            refused += isinstance(found, str)
    assert 100 < refused < 440


def test_the_boxes_follow_their_options():
    draws, sizes = np.random.default_rng(0).random((4000, DRAWS)), np.tile([500, 375], (4000, 1))
    feature = ImageFeature((8, 8), crop=RandomCrop((0.2, 0.4), (0.5, 1)), flip=True)
    left, top, width, height, _, mirrored = boxes_of(feature, sizes, draws).T
    assert np.allclose(np.percentile(width * height / (500 * 375), [0, 100]), [0.2, 0.4], atol=0.005)
    assert np.allclose(np.percentile(width / height, [0, 100]), [0.5, 1], atol=0.005)
    assert (left.min(), top.min(), (left + width).max(), (top + height).max()) == (0, 0, 500, 375)
    assert 0.47 < mirrored.mean() < 0.53

    def box(size, crop, width, height):
        return boxes_of(ImageFeature(size, crop=crop), np.array([[width, height]]), draws[:1])[0, :4].tolist()

    assert box((8, 8), RandomCrop((0.9, 1)), 900, 90) == [390, 0, 120, 90]  # No draw fits.
    assert box((8, 8), CenterCrop(), 320, 256) == [48, 16, 224, 224]
    assert box((10, 40), CenterCrop(0.5), 200, 200) == [50, 87, 100, 25]


@pytest.fixture
def files(tmp_path):
    """Pictures that show their box, each with a mask of half its size, and the same picture as frames."""
    picture = encoded(coordinates(120, 160))
    mask = encoded(coordinates(120, 160)[::2, ::2, 0].copy())
    rows = [
        aiotfrec.encode_sequence_example({"id": n, "image": picture, "mask": mask}, {"frames": [picture] * 2})
        for n in range(24)
    ]
    return aiotfrec.write_shards(tmp_path / "train", rows, 3)


def corners(batches):
    """Return each record's crops, as the first and the last pixel's places in the picture."""
    found = {}
    for batch in batches:
        for number, image in zip(batch["id"].tolist(), batch["image"], strict=True):
            found.setdefault(number, []).append([*image[0, 0, :2].tolist(), *image[-1, -1, :2].tolist()])
    return found


def test_crops_depend_on_the_seed_the_epoch_and_the_record_alone(files):
    features = ID | {"image": ImageFeature((200, 200), resample="nearest", **TRAINING)}
    golden = json.loads((ROOT / "tests/data/golden/crops.json").read_text())
    expected = {int(number): boxes for number, boxes in golden.items()}
    options = {"shuffle": Shuffle(7), "epochs": 2}

    assert corners(aiotfrec.stream(files, features, **options, batch_size=5)) == expected
    assert corners(aiotfrec.stream(files, features, **options, filter=lambda b: b["id"] >= 0)) == expected
    with aiotfrec.stream(files, features, **options, batch_size=6, indexed=True) as first:
        batches = [next(first)]
    for rank in range(3):
        batches += aiotfrec.stream(files, features, **options, shard=Shard(rank, 3), state=first.state_dict())
    order = sorted(range(len(batches)), key=lambda index: len(batches[index]["id"]) == 8)  # by epoch
    assert corners(batches[index] for index in order) == expected
    assert len({str(box) for boxes in expected.values() for box in boxes}) == 48
    assert corners(aiotfrec.stream(files, features, shuffle=Shuffle(8), epochs=2))[0] != expected[0]


def test_all_images_of_a_record_share_their_crop_and_flip(files):
    picture = ImageFeature((16, 16), **TRAINING)
    features = {"image": picture, "mask": ImageFeature((16, 16), "P", **TRAINING)}
    (batch,) = aiotfrec.stream(files, features, sequence_features={"frames": picture})
    assert np.array_equal(batch["frames"].values, np.repeat(batch["image"], 2, axis=0))
    assert np.abs(batch["mask"][..., 0] - batch["image"][..., 0].astype(int)).max() <= 4


def test_a_broken_image_is_located_and_skip_leaves_the_others_their_crops(tmp_path):
    value, features = jpeg(scene(60, 80)), ID | {"image": ImageFeature((8, 8), **TRAINING)}

    def stream(broken, **options):
        rows = [{"id": n, "image": value[: -50 if n == broken else None]} for n in range(6)]
        return aiotfrec.stream(aiotfrec.write_shards(tmp_path / "train", rows), features, **options)

    with pytest.raises(DecodeError, match=r"train-00000.*record 2, .*feature 'image': the image is broken"):
        list(stream(2))
    ((whole,), (skipped,)) = list(stream(None)), list(stream(2, on_corrupt="skip"))
    assert skipped["id"].tolist() == [0, 1, 3, 4, 5]
    assert np.array_equal(skipped["image"], whole["image"][skipped["id"]])


def test_decode_images_draws_once_for_each_row():
    value = jpeg(scene(60, 80))
    images = decode([[value, value, b""]] * 4, (8, 8), **TRAINING)
    assert np.array_equal(images[:, 0], images[:, 1]) and not images[:, 2].any()
    assert len({row.tobytes() for row in images}) == 4
    ragged = decode(aiotfrec.Ragged([value] * 5, [0, 2, 2, 4, 5]), (8, 8), **TRAINING)
    assert np.array_equal(ragged.values, images[[0, 0, 2, 2, 3], 0])


def test_random_choices_need_their_source():
    feature, value = ImageFeature(flip=True), encoded(coordinates(2, 3))
    with pytest.raises(ValueError, match="needs a numpy Generator"):
        decode_images(value, feature)
    with pytest.raises(ValueError, match=r"'image' crops or flips at random.*decode_images"):
        aiotfrec.parse_example([aiotfrec.encode_example({"image": value})], {"image": feature})
    assert {tuple(image[0, :, 0]) for image in decode([value] * 20, flip=True)} == {(0, 1, 2), (2, 1, 0)}


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: ImageFeature(crop=CenterCrop()), "crop needs a size"),
        (lambda: ImageFeature((8, 8), crop=RandomCrop), "crop must be"),
        (lambda: ImageFeature((8, 8), resample="lanczos"), "resample"),
        (lambda: RandomCrop(224), "area"),
        (lambda: RandomCrop(area=(0.5, 2)), "area"),
        (lambda: RandomCrop(ratio=(2, 1)), "ratio"),
        (lambda: CenterCrop(224), "fraction"),
    ],
)
def test_wrong_options_are_named(make, problem):
    with pytest.raises(ValueError, match=problem):
        make()


def test_sixteen_bits():
    depths = np.array([[1, 100], [800, 30000]], np.uint16)
    found = decode(encoded(depths), mode="I;16")
    assert (found.dtype, found[..., 0].tolist()) == (np.uint16, depths.tolist())
    assert decode(encoded(depths), (1, 1), "I;16").item() == 7725
    assert set(decode(encoded(depths), (5, 5), "I;16", resample="nearest").flat) == set(depths.flat)
    assert decode(encoded(np.full((1, 1), 3, np.uint8)), mode="I;16").item() == 3 * 257
    assert decode(encoded(np.full((64, 64), 100 * 257, np.uint16)), (2, 2), "L").ravel().tolist() == [100] * 4
    with pytest.raises(DecodeError, match="needs a grey image"):
        decode(encoded(scene(2, 2)), mode="I;16")


def test_a_palettes_indices_are_never_blended():
    image = Image.frombytes("P", (2, 1), bytes([0, 200]))
    image.putpalette(bytes(range(256)) * 3)
    assert decode(encoded(image), (1, 4), "P").ravel().tolist() == [0, 0, 200, 200]
    with pytest.raises(DecodeError, match="needs an image with a palette"):
        decode(encoded(scene(2, 2)), mode="P")


@pytest.mark.parametrize("kind", ["BMP", "GIF", "WebP"])
def test_other_formats_give_their_first_frame(kind):
    pixels = coordinates(5, 7) * 30
    later = {} if kind == "BMP" else {"save_all": True, "append_images": [Image.new("RGB", (7, 5))]}
    value = encoded(pixels, kind, lossless=True, **later)
    assert np.array_equal(decode(value), pixels)
    assert np.array_equal(decode(value, (3, 3), crop=CenterCrop(0.6)), pixels[1:4, 2:5])
    with pytest.raises(DecodeError, match="broken"):
        decode(value[:60])


def test_metadata_never_breaks_or_turns_an_image():
    pixels = scene(8, 16)
    assert np.array_equal(decode(encoded(pixels, icc_profile=bytes(2_000_000))), pixels)
    plain, exif = jpeg(pixels), Image.Exif()
    exif[0x0112] = 6  # turn right
    assert np.array_equal(decode(jpeg(pixels, exif=exif)), decode(plain))
    for marker, content in [(0xE0, b"JFIF"), (0xEE, b"Adobe"), (0xED, b"Photoshop 3.0\x008BIM\x03\xed")]:
        odd = plain[:2] + struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content + plain[2:]
        assert np.array_equal(decode(odd), decode(plain))
        assert np.array_equal(decode(odd, (4, 4)), decode(plain, (4, 4)))


@pytest.mark.parametrize("argument", ["features", "sequence_features"])
def test_several_images_in_one_feature_point_to_decode_images(tmp_path, argument):
    paths = aiotfrec.write_shards(tmp_path / "train", [{"frames": [encoded(scene(2, 2))] * 3}])
    with pytest.raises(DecodeError, match=r'VarLenFeature\("bytes"\).*decode_images'):
        list(aiotfrec.stream(paths, **{argument: {"frames": ImageFeature()}}))


@pytest.mark.parametrize("kind", ["4:2:0", "progressive", "grey", "PNG"])
@pytest.mark.parametrize("size", [(224, 224), (37, 19), (500, 700)])
def test_bicubic_is_pillows(kind, size):
    value = encoded(scene(375, 500)) if kind == "PNG" else jpeg(scene(375, 500) // 128 * 255, kind)
    expected = Image.open(io.BytesIO(value)).convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC)
    difference = decode_images(value, ImageFeature(size, resample="bicubic")).astype(int) - expected
    assert np.abs(difference).max() <= 1 and np.abs(difference).mean() < 0.01


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("normalize", [None, (0.5, 2), "each"])
@pytest.mark.parametrize("size", [None, (21, 35)])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "I;16"])
def test_normalize_and_channels_first(mode, size, normalize, channels_first):
    values = [
        jpeg(scene(40, 50), "grey" if mode in ("L", "I;16") else "4:2:0"),
        encoded(scene(40, 50), mode="L"),
    ]
    plain = ImageFeature(size, mode, crop=size and RandomCrop(), flip=True)
    expected = decode_images(values, plain, np.random.default_rng(0))
    if normalize == "each":
        normalize = np.linspace([0.1, 0.2], [0.7, 0.5], expected.shape[-1]).T
    ready = dataclasses.replace(plain, normalize=normalize, channels_first=channels_first)
    if normalize is not None:
        expected = ((expected / np.iinfo(expected.dtype).max - normalize[0]) / normalize[1]).astype(
            np.float32
        )
    got = decode_images(values, ready, np.random.default_rng(0))
    assert (got.dtype, got.flags.c_contiguous) == (expected.dtype, True)
    np.testing.assert_allclose(got, expected.transpose(0, 3, 1, 2) if channels_first else expected, atol=2e-6)
    assert eval(repr(ready), vars(aiotfrec)) == ready


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"normalize": True}, "must be .mean, std."),
        ({"normalize": ([0.5, 0.5], 1)}, "one number or 3"),
        ({"normalize": (0.5, 0)}, "above 0"),
        ({"normalize": (127.5, 127.5)}, "by 255"),
        ({"normalize": (0, 1), "mode": "P"}, "indices"),
        ({"channels_first": "yes"}, "channels_first"),
    ],
)
def test_wrong_forms_are_named(options, problem):
    with pytest.raises(ValueError, match=problem):
        ImageFeature(**options)


@pytest.mark.parametrize("resample", ["bilinear", "bicubic"])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_each_channel_is_resized_by_itself(mode, resample):
    pixels = np.dstack([scene(30, 40)[..., : len(mode) - 1], scene(30, 40)[..., 0] // 100])
    alone = [
        decode_images(encoded(band), ImageFeature((9, 11), "L", resample=resample))
        for band in pixels.transpose(2, 0, 1)
    ]
    assert np.array_equal(
        decode_images(encoded(pixels), ImageFeature((9, 11), mode, resample=resample)), np.dstack(alone)
    )


def test_bicubic_does_not_wrap_sixteen_bits():
    edge = np.repeat(np.uint16([[0, 0xFFFF]]), 4, axis=1)
    row = decode_images(encoded(edge), ImageFeature((1, 32), "I;16", resample="bicubic")).ravel().astype(int)
    assert (np.diff(row) >= 0).all() and (row[0], row[-1]) == (0, 0xFFFF)


def test_a_mask_of_one_bit():
    mask = scene(8, 8)[..., 0] > 150
    assert np.array_equal(decode_images(encoded(mask), ImageFeature(mode="P"))[..., 0], mask.view(np.uint8))


@pytest.mark.parametrize("shape", [(1 << 21, 1), (1, 1 << 21)])
def test_a_thin_image_takes_little_memory_and_keeps_its_levels(shape, tmp_path):
    ramp = (np.arange(1 << 21) >> 13).astype(np.uint8).reshape(shape)
    (tmp_path / "thin.png").write_bytes(encoded(ramp))
    code = f"""
import aiotfrec, re
value = open({str(tmp_path / "thin.png")!r}, "rb").read()
image = aiotfrec.decode_images(value, aiotfrec.ImageFeature((256, 256)))
print(*image.diagonal()[0], re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    *levels, peak_kib = map(int, python("-c", code).stdout.split())
    assert (levels, peak_kib < 400_000) == (list(range(256)), True)
