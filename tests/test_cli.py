import io
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import aiotfrec
from aiotfrec import encode_example, encode_sequence_example
from aiotfrec._cli import _run
from aiotfrec._dataset import sample, verify

from pictures import encoded
from support import COMPRESS, example, flip, framed, ids, make_files, offset_of, wait_until, write

COMMAND = [sys.executable, "-m", "aiotfrec"]
NASTY = "\x1b[31m[bold]'\"\n\u202e"


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        code = _run(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert code == status, out + err
        if "--json" in arguments:
            return [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]
        return out + err

    return run


def indexed(*palette):
    (image := Image.new("P", (2, 2))).putpalette(palette)
    return image


def png(shade):
    Image.new("RGB", (5, 4), (shade, 0, 0)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@pytest.fixture
def rich(tmp_path):
    rows = [
        {"x": [np.nan, -np.inf, 2.5], "text": "héllo", "image": png(255), "raw": b"\xff\0", "n": 3},
        {"x": [1.0], "text": "b", "image": png(0), "raw": b"\xfe\0"},
    ]
    return write(tmp_path / "data", map(encode_example, rows), "gzip")


def test_inspect(cli, rich, tmp_path):
    (report,) = cli("inspect", rich, "--json", "--images", tmp_path / "sheet.png")
    features = report["features"]
    assert (report["payload"], report["sampled"], report["files"][0]["compression"]) == (
        "Example",
        False,
        "gzip",
    )
    assert [features["x"][key] for key in ("type", "lengths", "range", "nans")] == [
        "float32",
        [1, 3],
        ["-Infinity", 2.5],
        1,
    ]
    assert [features[name]["content"] for name in ("image", "text", "raw")] == [["PNG"], ["text"], ["binary"]]
    assert features["n"]["missing"] == 0.5
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.getpixel((20, 20)) == (255, 0, 0)
    exec(report["snippet"], pasted := {})
    assert next(pasted["batches"])["image"][0].shape == (4, 5, 3)


def test_a_contact_sheet_replaces_only_a_png(rich, tmp_path, capsys):
    (shard := tmp_path / "shard").write_bytes(rich.read_bytes())
    assert _run(["inspect", "--images", str(shard), str(rich)]) == 2
    assert f"{shard} exists and is not a PNG" in capsys.readouterr().err
    assert shard.read_bytes() == rich.read_bytes()
    assert [_run(["inspect", "--images", str(tmp_path / "out.png"), str(rich)]) for _ in range(2)] == [0, 0]


def test_inspect_says_when_it_sampled(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 2000)
    make_files(tmp_path, [500, 500])
    assert "Sampled" in cli("inspect", tmp_path)
    assert "Read all: 1,000 records" in cli("inspect", tmp_path, "--all")


def test_other_payloads(cli, tmp_path):
    path = write(tmp_path / "data", [b"plain text"])
    assert "aiotfrec.records(" in cli("inspect", path)
    assert cli("head", path, "--json") == [{"payload": ["plain text"]}]
    assert "not an Example" in cli("verify", path, "--parse", status=1)


def test_head(cli, rich, tmp_path):
    (first,) = cli("head", "-n", 1, rich, "--json")
    assert [first[name] for name in ("x", "text", "raw")] == [
        ["NaN", "-Infinity", 2.5],
        ["héllo"],
        [{"base64": "/wA="}],
    ]
    assert "image: [<PNG" in cli("head", rich)
    path = write(tmp_path / "steps", [encode_sequence_example({"a": 1}, {"b": [[1], [2, 3]]})] * 3)
    flip(path, -6)
    assert (
        cli("head", "-n", 2, path, "--json")
        == cli("head", path, "--json", status=1)
        == [{"a": [1], "b": [[1], [2, 3]]}] * 2
    )


@pytest.mark.parametrize("command", ["inspect", "head", "count", "index"])
def test_names_and_values_stay_text(cli, tmp_path, command):
    path = write(tmp_path / NASTY, [encode_example({NASTY: NASTY})])
    printed = cli(command, path)
    assert "[bold]" in printed
    assert all(line.isprintable() for line in (printed + cli(command, f"{path}?x", status=2)).split("\n"))
    if command == "inspect":
        exec(printed[printed.index("import aiotfrec") :], pasted := {})
        assert next(pasted["batches"])[NASTY][0] == NASTY.encode()


def test_count_and_index(cli, tmp_path, cache, monkeypatch):
    paths = make_files(tmp_path, [3, 4], compression=["none", "gzip"])
    files = [{"path": str(path), "records": records} for path, records in zip(paths, (3, 4), strict=True)]
    assert cli("count", tmp_path, "--json") == [{"records": 7, "files": files}]
    assert cli("index", tmp_path, "--json")[0]["records"] == 7
    monkeypatch.setenv("AIOTFREC_CACHE_DIR", str(cache / "unused"))
    assert aiotfrec.count(tmp_path) == 7
    assert len(list((cache / "unused").iterdir())) == 1  # A small plain file is indexed without its sidecar.


@pytest.mark.parametrize("damaged", [[], [0], [17], [3, 39]])
def test_verify_finds_each_damaged_range(cli, tmp_path, monkeypatch, damaged):
    monkeypatch.setattr(verify, "_RANGE_BYTES", 1 << 20)
    (path,) = make_files(tmp_path, [40], padding=100_000)
    write(tmp_path / "large and nested", [example(0, 3 << 20), framed(*[bytes(1000)] * 3000), b""])
    for record in damaged:
        flip(path, offset_of(record, 100_000) + 50)
    (report,) = cli("verify", tmp_path, "--json", status=int(bool(damaged)))
    assert [(item["record"], item["offset"]) for item in report["damage"]] == [
        (n, offset_of(n, 100_000)) for n in damaged
    ]
    assert report["records"] == 43 - len(damaged)


def test_verify_names_missing_shards_and_foreign_files(cli, tmp_path):
    paths = aiotfrec.write_shards(tmp_path / "data", map(example, range(9)), 3)
    os.unlink(paths[1])
    assert f"{paths[1]}: the shard is missing" in cli("verify", tmp_path, status=1)
    assert "OK" in cli("verify", paths[0])
    (tmp_path / "table").write_text("a,b,c\n1,2,3\n4,5,6\n")
    assert "CSV" in cli("verify", tmp_path / "table", status=1)


def test_verify_points_out_a_lone_shard_and_duplicates(cli, tmp_path):
    paths = aiotfrec.write_shards(tmp_path / "data", map(example, range(4)), 2)
    assert "warning" not in cli("verify", paths[0])
    write(tmp_path / "data-00000-of-00001.tfrecord.gz", map(example, range(4)), "gzip")
    assert "1 duplicate" in cli("verify", *tmp_path.iterdir(), status=1)
    (report,) = cli("verify", tmp_path, "--json", status=1)
    assert report["duplicates"] == [
        [f"{tmp_path}/data-*-of-00001.tfrecord.gz", f"{tmp_path}/data-*-of-00002.tfrecord"]
    ]
    os.unlink(paths[1])
    assert f"{paths[1]}: the shard is missing" in cli("verify", paths[0], status=1)
    assert "OK" in cli("verify", tmp_path / "data-00000-of-00002*")


def test_verify_checks_what_a_shell_has_expanded(cli, tmp_path):
    paths = aiotfrec.write_shards(tmp_path / "data", map(example, range(8)), 4, index=True)
    assert "OK" in cli("verify", *paths[:2])
    os.unlink(paths[2])
    (report,) = cli("verify", *paths[:2], paths[3], "--json", status=1)
    assert report["missing_shards"] == [paths[2]]
    write(Path(paths[0]), [example(0)])
    assert "its sidecar index was made for" in cli("verify", paths[0], status=1)
    cli("index", tmp_path)
    assert "OK" in cli("verify", paths[0])
    (report,) = cli("verify", write(tmp_path / "x-0-of-9999999", []), "--json", status=1)
    assert len(report["missing_shards"]) == 1000


def test_only_the_commands_that_look_take_half_a_set(cli, tmp_path):
    write(tmp_path / "data-0-of-2", [example(7)])
    assert "id: 7" in cli("head", tmp_path).replace("[", "") and "1 file" in cli("inspect", tmp_path)
    for command in ("count", "bench"):
        assert "data-1-of-2" in cli(command, tmp_path, status=2)


@pytest.mark.parametrize("names", [("a.tfrecord", "a.tfrecord.gz"), ("a-0-of-3", "a-2-of-3")])
def test_inspect_suggests_a_call_that_runs_on_a_set_that_is_not_whole(cli, tmp_path, names):
    for count, name in enumerate(names, 1):
        write(tmp_path / name, map(example, range(count)))
    snippet = cli("inspect", tmp_path, "--json")[0]["snippet"]
    exec(snippet, pasted := {})
    assert "not one whole data set" in snippet
    assert [batch["id"].tolist() for batch in pasted["batches"]] == [[0, 1]]


def test_inspect_suggests_one_split_of_a_tfds_folder(cli, tmp_path):
    splits = [{"name": name, "shardLengths": ["1"]} for name in ("test", "train")]
    (tmp_path / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}))
    for number, split in enumerate(splits):
        shard = write(tmp_path / f"toy-{split['name']}.tfrecord-00000-of-00001", [example(number)])
    exec(cli("inspect", tmp_path, "--json")[0]["snippet"], pasted := {})
    assert [batch["id"].tolist() for batch in pasted["batches"]] == [[1]]
    assert "tfds" not in cli("inspect", shard, "--json")[0]["snippet"].replace(str(tmp_path), "")


@pytest.mark.parametrize("scheme", ["", "file://", "local://"])
@pytest.mark.parametrize("content", [b"my notes", COMPRESS["gzip"](b"a,b\n1,2\n" * 9)])
def test_commands_replace_only_their_own_kind_of_file(cli, tmp_path, scheme, content):
    (path,) = make_files(tmp_path, [3])
    (other := tmp_path / f"{path.name}.aioidx").write_bytes(content)
    assert "not a TFRecord file" in cli("repair", path, "-o", f"{scheme}{other}", "--force", status=2)
    assert "not an index" in cli("index", f"{scheme}{path}", status=2)
    assert (other.read_bytes(), len(os.listdir(tmp_path))) == (content, 2)
    other.write_bytes(b"")
    cli("index", f"{scheme}{path}")
    flip(other, -1)
    cli("index", f"{scheme}{path}")
    (tmp_path / "new").touch()
    assert "Wrote 3" in cli("repair", path, "-o", f"{scheme}{tmp_path}/new", "--force")


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_repair(cli, tmp_path, compression):
    (path,), new = make_files(tmp_path, [9]), tmp_path / "new.gz"
    flip(path, offset_of(4))
    path.write_bytes(before := COMPRESS[compression](path.read_bytes()))
    (report,) = cli("repair", path, "--output", new, "--json")
    assert (report["records"], report["lost"][0]["offset"]) == (8, offset_of(4))
    assert ids(new, compression="gzip") == [0, 1, 2, 3, 5, 6, 7, 8]
    assert "--force" in cli("repair", path, "-o", new, status=2)
    assert "Wrote 8 records" in cli("repair", path, "-o", new, "--force")
    (tmp_path / "link").symlink_to(path)
    assert "never changed" in cli("repair", path, "-o", tmp_path / "link", "--force", status=2)
    assert (path.read_bytes(), len(os.listdir(tmp_path))) == (before, 3)


def test_bench(cli, rich):
    (report,) = cli("bench", rich, "--seconds", 0.1, "--json")
    assert report["records_per_second"] > 0 < report["mb_per_second"]
    assert report["bottleneck"] in ("storage", "decoding", "consumer")
    assert "larger shards" in " ".join(report["advice"])


@pytest.mark.parametrize(
    "arguments", [["count"], ["nonsense"], ["head", "-n", "-1", "x"], ["verify", "missing*"]]
)
def test_a_wrong_call_is_one_line(cli, arguments):
    assert cli(*arguments, status=2).count("\n") == 1


def test_version_and_a_closed_pipe(tmp_path):
    assert subprocess.check_output([*COMMAND, "--version"], text=True) == f"aiotfrec {aiotfrec.__version__}\n"
    (path,) = make_files(tmp_path, [20_000])
    with subprocess.Popen(
        [*COMMAND, "head", "-n", "20000", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        errors = [line for line in process.stderr if b"portable" not in line]
    assert (process.returncode, errors) == (0, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_bar_on_a_terminal_and_nothing_left_after_ctrl_c(tmp_path, number):
    (path,) = make_files(tmp_path, [9])
    code = """
import signal, time, aiotfrec._cli, aiotfrec._storage.local.reads
signal.signal(signal.SIGINT, signal.default_int_handler)
aiotfrec._storage.local.reads.FileReader.read = lambda *_: time.sleep(600)
aiotfrec._cli.main()
"""
    ours, theirs = pty.openpty()
    call = [sys.executable, "-c", code, "repair", path, "-o", tmp_path / "new", "--json"]
    with subprocess.Popen(
        call, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"NO_COLOR": "1", "TERM": "xterm"}
    ) as process:
        shown = bytearray()
        try:
            wait_until(lambda: shown.extend(os.read(ours, 4096)) or b"-:--:--" in shown)
            assert len(os.listdir(tmp_path)) == 2
        finally:
            process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == (b"", 128 + number)
    os.close(ours), os.close(theirs)
    assert b"Repairing" in shown
    assert b"\x1b[3" not in shown  # no colour
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("pixels", "suggested"),
    [
        ([np.zeros((2, 2), np.uint16)], "ImageFeature(mode='I;16')"),
        ([np.zeros((2, 2), np.uint8), encoded(np.zeros((2, 2), np.uint8), "JPEG")], "ImageFeature(mode='L')"),
        ([np.zeros((2, 2), np.uint8), encoded(np.zeros((2, 2, 3), np.uint8), "JPEG")], "ImageFeature()"),
        ([indexed(1, 2, 3), indexed(1, 2, 3, 4, 5, 6)], "ImageFeature(mode='P')"),
        ([indexed(1, 2, 3), indexed(4, 5, 6)], "ImageFeature()"),
        ([np.zeros((2, 2, 4), np.uint8), np.zeros((2, 2), np.uint8)], "ImageFeature(mode='RGBA')"),
        ([np.zeros((2, 2), np.uint16), np.zeros((2, 2, 3), np.uint8)], "FixedLenFeature([], 'bytes')"),
    ],
)
def test_inspect_suggests_an_image_feature_that_loses_nothing(cli, tmp_path, pixels, suggested):
    paths = aiotfrec.write_shards(
        tmp_path / "train", [{"image": item if isinstance(item, bytes) else encoded(item)} for item in pixels]
    )
    assert f"'image': {suggested}," in cli("inspect", *paths)
