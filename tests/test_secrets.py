"""No login shows in a repr, an error or a log, whatever it holds and wherever it is passed."""

import contextlib
import inspect
import logging
import random
import string
import traceback
from pathlib import Path

import pyarrow as pa
import pytest

import aiotfrec
import aiotfrec.arrow
from aiotfrec import Limits, Mix, Source, stream
from aiotfrec._cli import _run
from aiotfrec._spec.options import DEFAULTS
from aiotfrec._storage.urls import found_path, public

from support import ID, example, flip, ids, write

# Each is refused before any request, or goes to a closed port of this machine.
PASSWORDS = [f"hunter{mark}hunter" for mark in ("", *"/?#@: '\"\n[*%", "::", "/?#@:", "?a=", "/a*/")]
URL = "http://me:hunter/ ?'@hunter@127.0.0.1:1/train?sig=hunter"
WRONG_VALUES = [
    URL,
    URL.encode(),
    Path(URL),
    [URL],
    (URL, 3),
    [(URL, 3)],
    {URL: 3},
    {"name": URL},
    {"version": URL},
    {"key": "hunter", "secret": "hunter"},
    [("token", "hunter")],
    ["x" * 170, URL],
]
ONCE = Limits(retries=0)


def everything_said(function, *arguments, **options):
    """Return the repr of what a call makes, and all that its error, or that of its first batch, says."""
    said = ""
    try:
        made = function(*arguments, **options)
        said = repr(made)
        if isinstance(made, aiotfrec.Stream):
            with made:
                next(made, None)
                said += repr(made.stats())
    except (ValueError, TypeError, OSError, ArithmeticError, aiotfrec.TFRecordError) as error:
        said += repr(error) + "".join(traceback.format_exception(error, limit=0))
    return said


@pytest.mark.parametrize(
    "form",
    [
        "s3://me:{}@bucket/data/train@4",
        "https://me:{}@host/data/train?sig=hunter&by=a@b.org",
        "https://me:{}@127.0.0.1:1",
        "https://me:1234{}@example.org/train",
        "abfss://me:{}@account.dfs.core.windows.net/train",
        "zip://*.tfrecord::simplecache::ftp://me:{}@host/all.zip",
        "ssh://me:{0}@host/a.tar::https://me:{0}@host/train",
        " https://me:{}@host/train",
    ],
)
def test_a_password_may_hold_any_character(form):
    choose = random.Random(0)
    marks = [
        "".join(choose.choices(string.punctuation + "/@ \né", k=choose.randrange(4))) for _ in range(900)
    ]
    for before, between, after in zip(marks[::3], marks[1::3], marks[2::3], strict=True):
        url = form.format(f"{before}hunter{between}hunter{after}")
        assert "hunter" not in repr(Source(url)), url


@pytest.mark.parametrize(
    "path",
    [
        "data/a:b@c/train@4",
        "/data/what?.tfrecord",
        "s3://bucket/2024-01-01T00:00/me@example.org/train@4",
        "s3://arn:aws:s3:eu-west-1:1:accesspoint/name/train@4",
        "gs://bucket/train-?????-of-00004#17",
        "hf://datasets/org/name@main/train",
        "abfss://container@account.dfs.core.windows.net/train",
        "http://127.0.0.1:8000/me@example.org/train",
        "http://[::1]:8000/a@b/train",
        "hdfs://namenode:8020/a@b/train@4.tfrecord",
        "tar://*::/data/a@b/all.tar",
        "memory://a/b:c@d/train",
    ],
)
def test_a_path_without_a_login_is_shown_whole(path):
    assert public(path) == found_path(path) == path


def test_a_file_that_was_found_keeps_its_whole_path():
    assert found_path("https://me:hunter@host/a@b/c@d?sig=hunter") == "https://host/a@b/c@d"
    assert public("https://me:hunter@host/data/train@4?sig=hunter") == "https://host/data/train@4"


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("scheme", ["http", "ftp", "simplecache::http"])
def test_a_failed_request_shows_no_login(scheme, password, caplog):
    url = f"{scheme}://me:{password}@127.0.0.1:1/train"
    with caplog.at_level(logging.DEBUG, "aiotfrec"):
        said = everything_said(stream, url, ID, limits=ONCE)
    assert "Error" in said and "hunter" not in said + caplog.text


@pytest.mark.parametrize("call", [aiotfrec.count, lambda url: aiotfrec.write_shards(url, [{"id": 1}])])
def test_a_login_that_no_client_could_read_is_refused_before_any_request(call):
    with pytest.raises(ValueError, match=r"login of ftp://\.\.\./127\.0\.0\.1:1/train.*percent-encode"):
        call("ftp://localhost:hunter/hunter@127.0.0.1:1/train")


def calls(path, out):
    """Yield each public function with good arguments, and the names of further ones."""
    table = pa.table({"id": [1]})
    for function in (stream, aiotfrec.records, aiotfrec.arrow.read):
        yield function, {"files": path}, DEFAULTS
    for function in (aiotfrec.count, aiotfrec.infer_features, aiotfrec.open_indexed, Source):
        yield function, {"files": path}, ()
    yield aiotfrec.write_shards, {"prefix": out, "rows": [{"id": 1}]}, ()
    yield aiotfrec.arrow.write, {"prefix": out, "table": table}, ()
    yield aiotfrec.parse_example, {"records": [example(1)], "features": ID}, ()
    yield aiotfrec.decode_raw, {"values": b"", "dtype": "uint8"}, ()
    yield aiotfrec.Schema.from_tfx, {}, ()
    yield aiotfrec.Shard, {"rank": 0, "world_size": 1}, ()
    for function in (Mix, Limits, aiotfrec.Shuffle, aiotfrec.ImageFeature, aiotfrec.VarLenFeature):
        yield function, {}, ()


@pytest.mark.parametrize("value", WRONG_VALUES, ids=range(len(WRONG_VALUES)))
def test_a_login_in_the_wrong_argument(value, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "data.tfrecord", [example(1)])
    for function, good, further in calls(path, tmp_path / "out" / "train"):
        for name in {*inspect.signature(function).parameters, *further} - {"options", "prefix"}:
            if name == "files" and "key" in str(value):
                continue  # Those are the names of files.
            said = everything_said(function, **{**good, name: value})
            assert "hunter" not in said + caplog.text, (function, name)


def test_a_url_as_the_name_of_a_source(tmp_path, caplog):
    path = write(tmp_path / "data.tfrecord", [example(1)])
    for source in (Source(path), Source(tmp_path / "missing"), Source(path, filter=lambda batch: 1 / 0)):
        mix = Mix({URL: source, "other": Source([path] * 9)})
        assert "hunter" not in repr(mix) + everything_said(stream, mix, ID) + caplog.text


@pytest.mark.parametrize(
    "arguments",
    [
        [URL],
        ["count", URL],
        ["count", f"--{URL}"],
        ["head", "data", "-n", URL],
        ["count", "data", f"--compression={URL}"],
        ["convert", "data", URL],
        ["convert", "data", "out", "--scratch", URL],
        ["convert", "data", "out.parquet", "--text", URL],
        ["repair", "data", "--output", URL],
        ["inspect", "data", "--images", URL],
    ],
)
def test_the_command_line(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data", [example(1)])
    assert _run(arguments) == 2
    assert "hunter" not in "".join(capsys.readouterr())


def test_errors_and_logs_spell_out_control_characters(tmp_path, caplog):
    name = "a\x1b[2J\nb\u202e"
    path = write(tmp_path / name, [aiotfrec.encode_example({"id": 1, name: 2})] * 3)
    said = [everything_said(stream, path, {name: aiotfrec.FixedLenFeature([], "bytes")})]
    said.append(everything_said(stream, path, {"other": aiotfrec.FixedLenFeature([], "bytes")}))
    said.append(everything_said(aiotfrec.Schema.from_tfx, path))
    flip(path, -1)
    said.append(everything_said(ids, path))
    with contextlib.suppress(aiotfrec.TFRecordError):
        ids(path, on_corrupt="skip")
    for text in (*said, *caplog.messages):
        assert "\x1b" not in text and "\u202e" not in text and r"a\x1b[2J\nb\u202e" in text
    assert caplog.messages
