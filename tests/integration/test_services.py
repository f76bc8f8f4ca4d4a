"""The services' own rules for tokens, quotas, logins and commits, with the real clients and clouds.py."""

import asyncio
import json
import pickle
import tempfile
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import test_clouds
from fsspec.asyn import get_loop, sync
from test_clouds import SMALL, STORES, fill, on, read, records, rest_of, started

import aiotfrec
from aiotfrec import Limits, StorageError, TFRecordWriter, write_shards
from aiotfrec._cli import _run
from aiotfrec._storage import failures
from aiotfrec._storage.remote.azure import AzureBackend

from clouds import Cloud, Handler
from support import example

pytestmark = pytest.mark.usefixtures("no_backoff")
cloud = test_clouds.cloud


def authorization(cloud):
    return cloud.local.request.headers["Authorization"]


@pytest.fixture
def tokens(need):
    """A token server. It gives its `failures` first, and then the tokens "t1", "t2" and so on."""

    class Tokens(Handler):
        def route(self, path):
            return "token", self.answer

        def answer(self):
            if server.failures:
                status, error = server.failures.pop()
                return self.send(status, error and json.dumps({"error": error}))
            server.given += 1
            token = {"access_token": f"t{server.given}", "expires_in": 3600, "token_type": "Bearer"}
            token |= {"expires_on": int(time.time()) + 3600, "resource": "storage"}
            self.send(200, json.dumps(token), {"Content-Type": "application/json"})

    need.loopback()
    with Cloud("http") as server:
        server.RequestHandlerClass, server.failures, server.given = Tokens, [], 0
        yield server


def log_in_to_google(cloud, tokens):
    from google.oauth2.credentials import Credentials

    secrets = dict.fromkeys(("refresh_token", "client_id", "client_secret"), "dummy")
    cloud.options["token"] = Credentials(None, token_uri=tokens.url, **secrets)


@on("gs")
def test_only_a_lasting_failure_to_renew_a_google_token_is_final(cloud, tokens):
    fill(cloud, "x")
    log_in_to_google(cloud, tokens)
    tokens.failures = [(400, "invalid_grant")]
    with pytest.raises(PermissionError, match="invalid_grant"):
        read(cloud, "x")
    tokens.failures = [(502, "")] * 2
    assert read(cloud, "x") == [0]
    assert len(tokens.log) == 4


@on("gs")
def test_a_google_token_that_ends_early_is_renewed_once(cloud, tokens):
    cloud.put("x", records(range(100), 8000))
    log_in_to_google(cloud, tokens)
    cloud.trouble = lambda _, number: 401 if number > 3 and authorization(cloud) == "Bearer t1" else None
    assert read(cloud, "x", limits=SMALL) == list(range(100))
    assert tokens.given == 2


@on("hf")
def test_the_hubs_token_and_signed_urls_are_renewed(cloud, monkeypatch):
    cloud.put("x", records(range(100), 8000))
    del cloud.options["token"]
    monkeypatch.setenv("HF_TOKEN", cloud.token)
    source, first = started(cloud, "x")
    monkeypatch.setenv("HF_TOKEN", "hf_newer")
    cloud.token, cloud.signature = "hf_newer", 1
    assert first + rest_of(source) == list(range(100))
    assert cloud.log.count("redirect") == 2 < cloud.log.count("read") / 4


@on("s3")
def test_keys_that_have_expired_are_read_again(cloud, tmp_path, monkeypatch):
    cloud.put("x", records(range(100), 8000))
    del cloud.options["key"], cloud.options["secret"]
    keys = tmp_path / "credentials"
    keys.write_text("[default]\naws_access_key_id=OLD\naws_secret_access_key=dummy\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    source, first = started(cloud, "x")
    keys.write_text(keys.read_text().replace("OLD", "NEW"))
    cloud.trouble = lambda *_: (400, "ExpiredToken") if "=OLD/" in authorization(cloud) else None
    assert first + rest_of(source) == list(range(100))


@on("az")
def test_an_azure_credential_outlives_each_loop_and_stays_unused(cloud, tokens, monkeypatch):
    """The SDK sends tokens only over TLS, so this asks for them as its client would."""
    from azure.identity.aio import ManagedIdentityCredential

    monkeypatch.setenv("IDENTITY_ENDPOINT", f"{tokens.url}/token")
    monkeypatch.setenv("IDENTITY_HEADER", "dummy")
    login = ManagedIdentityCredential()
    for number in (1, 2):
        shared = AzureBackend.for_writing({"credential": login})["credential"]
        assert asyncio.run(shared.get_token(f"scope{number}")).token == f"t{number}"
    assert isinstance(pickle.loads(pickle.dumps(login)), ManagedIdentityCredential)
    sync(get_loop(), shared.close)


@on("hf")
def test_a_stalled_redirect_is_asked_for_again(cloud):
    fill(cloud, "x")
    released = threading.Event()

    def stall(kind, _):
        if kind == "redirect" and cloud.log.count(kind) == 1:
            released.wait(20)

    cloud.trouble, began = stall, time.monotonic()
    assert read(cloud, "x") == [0]
    released.set()
    assert time.monotonic() - began < 15
    assert Counter(cloud.log)["redirect"] == 2


@pytest.mark.parametrize(
    ("status", "quotas", "seconds"),
    [(429, '"api";r=0;t=55', 55), (503, '"api";r=9;t=55', 0), (429, '"a";r=7;t=90, "b";t=4;r=0', 4)],
)
def test_only_a_spent_quota_is_waited_for(status, quotas, seconds):
    error = SimpleNamespace(status=status, headers={"ratelimit": quotas}, __cause__=None)
    assert failures.retry_after_seconds(error) == seconds


@on(*STORES)
def test_an_empty_file_exists(cloud):
    fill(cloud, "x")
    cloud.put("empty", b"")
    assert read(cloud, ["empty", "x"]) == [0]


@on("s3")
def test_a_directory_bucket(cloud):
    names = [f"set/t-0000{number}-of-00004" for number in range(4)]
    fill(cloud, *names, "set/u")
    cloud.root += "--use1-az4--x-s3"
    for files in ("s*/t-*", names):
        cloud.log.clear()
        assert read(cloud, files) == [0, 1, 2, 3]
        assert "stat" not in cloud.log


@on("s3", "gs")
def test_numbered_shards_need_no_listing(cloud):
    fill(cloud, *(f"set/t-0000{number}-of-00004.tfrecord" for number in range(4)))
    cloud.may_list = False
    assert read(cloud, "set/t@4") == [0, 1, 2, 3]
    with pytest.raises(PermissionError, match="set/t-00000-of-00005"):
        read(cloud, "set/t@5")


@on("s3")
def test_a_login_for_one_folder_only(cloud):
    fill(cloud, "set/x")
    cloud.trouble = lambda *_: 403 if cloud.local.request.path == "/box/set" else None
    assert read(cloud, "set") == [0]


@pytest.mark.parametrize("kind", ["stat", "read"])
@on("s3", "gs", "hf", "http")
def test_a_refusal_gives_the_servers_reason(cloud, kind):
    fill(cloud, "x")
    cloud.reason = lambda request: "Billing is off"
    cloud.trouble = lambda asked, _: 403 if kind in ("stat", asked) else None
    with pytest.raises(PermissionError, match="Billing is off"):
        read(cloud, "x")


@on("gs", "hf", "http")
def test_a_reason_repeats_no_secret(cloud, tokens):
    fill(cloud, "x")
    if cloud.protocol == "gs":
        from google.oauth2.credentials import Credentials

        cloud.options["token"] = Credentials("hush-hush")
    cloud.signature = "hush-hush"
    cloud.reason = lambda request: f"Bad {request.headers['Authorization']} for {request.path} \x1b[2J"
    cloud.trouble = lambda kind, _: 403 if kind == "read" else None
    with pytest.raises(PermissionError, match="Bad") as caught:
        read(cloud, "x")
    assert [text for text in ("hush", "bWU6ZHVtbXk", "\x1b") if text in str(caught.value)] == []


@on("az")
def test_azure_is_sent_a_signature_that_no_reason_repeats(cloud):
    fill(cloud, "x")
    cloud.options = {
        "connection_string": f"BlobEndpoint={cloud.url}/me;SharedAccessSignature=sp=r&sig=hush%2B"
    }
    cloud.reason = lambda request: f"Bad {request.query['sig']} here"
    cloud.trouble = lambda kind, _: 403 if kind == "read" else None
    with pytest.raises(PermissionError, match=r"Bad \*\*\* here"):
        read(cloud, "x")


@on("az")
@pytest.mark.parametrize(("cause", "passes"), [("temporarily_unavailable", True), ("invalid_client", False)])
def test_a_chain_of_azure_credentials_is_asked_again_after_a_passing_failure(cloud, cause, passes):
    from azure.core.exceptions import ClientAuthenticationError
    from azure.identity.aio import ChainedTokenCredential

    async def fail(*scopes, **keywords):
        raise ClientAuthenticationError(f"Authentication failed: {cause}")

    with pytest.raises(ClientAuthenticationError) as caught:
        asyncio.run(ChainedTokenCredential(SimpleNamespace(get_token=fail)).get_token("scope"))
    assert failures.is_transient(caught.value) == passes


def test_readers_is_the_only_limit_on_requests(cloud):
    names = [f"set/{number:03d}" for number in range(110)]
    fill(cloud, *names)
    all_there, waits = threading.Barrier(len(names)), []

    def gather(kind, _):
        if kind == "read" and len(waits) < len(names):
            waits.append(None)
            all_there.wait(20)

    cloud.trouble = gather
    files = aiotfrec.count(f"{cloud.root}/set/", storage_options=cloud.options, limits=Limits(readers=128))
    assert (files, all_there.broken) == (len(names), False)


@on("s3")
def test_s3fs_has_no_timeout_of_its_own(cloud, monkeypatch):
    fill(cloud, "x")
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 0.02)
    cloud.trouble = lambda *_: time.sleep(0.1)
    assert read(cloud, "x", limits=Limits(retries=0)) == [0]
    cloud.trouble = lambda kind, _: time.sleep(0.1 * (kind == "write"))
    flags = [f"--storage-option={name}={value}" for name, value in cloud.options.items()]
    assert _run(["index", f"{cloud.root}/x", *flags]) == 0
    assert cloud.log.count("write") == 1


@pytest.fixture
def to_hub(cloud, monkeypatch, tmp_path):
    """Writes a set to the Hub, and sees that no temporary file stays."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def write(rows, **options):
        write_shards(f"{cloud.root}/set/t", rows, storage_options=cloud.options, **options)

    yield write
    assert list(scratch.iterdir()) == []


@on("hf")
def test_a_set_replaces_another_in_one_commit(cloud, to_hub):
    to_hub([example(number) for number in range(9)], num_shards=3, index=True)
    assert (len(cloud.objects), cloud.log.count("commit")) == (6, 1)
    cloud.log.clear()
    assert aiotfrec.count(f"{cloud.root}/set", storage_options=cloud.options) == 9
    to_hub([example(number, 8000) for number in range(4)], max_bytes=20_000)
    assert (len(cloud.objects), cloud.log.count("commit"), cloud.log.count("write")) == (2, 1, 2)
    assert read(cloud, "set") == [0, 1, 2, 3]


@on("hf")
def test_a_failed_set_makes_no_commit(cloud, to_hub):
    with pytest.raises(TypeError):
        to_hub([example(0, 1 << 20), example(1, 1 << 20), {"id": 1j}], max_bytes=20_000)
    assert (cloud.log.count("commit"), cloud.log.count("write")) == (0, 1)


@on("hf")
def test_a_commit_waits_for_the_quota_and_replaces_a_set_that_came_first(cloud, to_hub):
    times = []

    def interfere(kind, _):
        if kind == "commit":
            times.append(time.monotonic())
            if len(times) == 1:
                return 429, "Slow", {"RateLimit": '"api";r=0;t=1'}
            if len(times) == 2:
                cloud.put("set/t-00000-of-00001.tfrecord", records([9]))

    cloud.trouble = interfere
    to_hub([example(0), example(1)], num_shards=2)
    assert read(cloud, "set") == [0, 1]
    assert (len(times), times[1] - times[0] >= 1) == (3, True)


@on("hf")
def test_one_file_is_one_commit_unless_the_hub_ignores_it(cloud, to_hub):
    cloud.put("x.aioidx", b"old")
    with TFRecordWriter(f"{cloud.root}/x", storage_options=cloud.options) as writer:
        writer.write(example(1))
    assert (list(cloud.objects), cloud.log.count("commit")) == (["x"], 1)
    with pytest.raises(StorageError, match="gitignore"):
        TFRecordWriter(f"{cloud.root}/x.ignored", storage_options=cloud.options).close()
