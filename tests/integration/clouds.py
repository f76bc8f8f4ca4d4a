"""A store on loopback that speaks to the real clients of S3, Google, Azure and the Hub, and to browsers.

It follows each service where a reader could go wrong: pages, versions, encodings and redirects.
"""

import base64
import gzip
import hashlib
import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

_generations = itertools.count(1000)
WHEN = "Tue, 03 Mar 2020 10:00:00 GMT"


@dataclass
class Stored:
    """One version of an object. `edits` counts the changes of its metadata."""

    data: bytes
    encoding: str | None = None
    edits: int = 0
    generation: int = field(default_factory=lambda: next(_generations))

    def __post_init__(self):
        self.md5 = hashlib.md5(self.data)

    @property
    def revision(self):
        return f"{self.generation}x{self.edits}"


class Cloud(ThreadingHTTPServer):
    """Holds `objects` under the URL `root`, and logs the kind of each request: list, stat, read and so on.

    `trouble(kind, number)` may return "cut", "drop", a status, or (status, error code, headers).
    """

    request_queue_size = 512

    def __init__(self, protocol):
        super().__init__(("127.0.0.1", 0), HANDLERS[protocol])
        self.url = url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.history, self.commits = {}, {}, {}
        self.log, self.bytes_sent, self.lock = [], 0, threading.Lock()
        self.page_size, self.signature, self.trouble = 1000, 0, lambda kind, number: None
        self.is_mirror = False  # of the Hub: it serves the latest commit, whichever was asked for
        self.gives_md5 = True  # on Azure
        self.token = "hf_dummy"  # the one that the Hub accepts
        self.large = {}  # what was uploaded to the Hub ahead of a commit, by its hash
        self.may_list = True  # If not, a missing key is denied too.
        self.reason = lambda request: "no"  # for a refusal
        self.local = threading.local()  # Its `request` is the one that `trouble` is asked about.
        account = f"AccountName=me;AccountKey=c2VjcmV0;BlobEndpoint={url}/me"
        self.protocol = protocol
        self.root, self.options = {
            "s3": ("s3://box", {"endpoint_url": url, "key": "dummy", "secret": "dummy"}),
            "gs": ("gs://box", {"endpoint_url": url, "token": "anon"}),
            "az": ("az://box", {"connection_string": account}),
            "hf": ("hf://datasets/me/box", {"endpoint": url, "token": "hf_dummy"}),
            "http": (f"http://me:dummy@127.0.0.1:{self.server_port}/box", {}),
        }[protocol]

    def put(self, name, data, encoding=None):
        self.objects[name] = stored = Stored(data, encoding)
        self.history[str(stored.generation)] = stored
        return stored

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that hangs up is no news here."""


class Handler(BaseHTTPRequestHandler):
    """What the services share. A subclass has `route`, which returns a request's kind and its answer."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        cloud, target = self.server, urlsplit(self.path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.query = dict(parse_qsl(target.query))
        kind, answer = self.route(unquote(target.path))
        with cloud.lock:
            number = len(cloud.log)
            cloud.log.append(kind)
            cloud.last_request = f"{self.path}\n{self.headers}"
        cloud.local.request = self
        self.fault = fault = 403 if kind == "list" and not cloud.may_list else cloud.trouble(kind, number)
        self.close_connection |= fault in ("cut", "drop")
        if fault in (None, "cut"):
            answer()
        elif fault != "drop":
            self.refuse(*fault if isinstance(fault, tuple) else [fault])

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def send(self, status, body=b"", headers=()):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def refuse(self, status, code="Refused", headers=()):
        status = 403 if status == 404 and not self.server.may_list else status
        text, said = self.explain(code, self.server.reason(self))
        self.send(status, text, said | dict(headers))

    def explain(self, code, reason):
        text = f"<Error><Code>{code}</Code><Message>{escape(reason)}</Message></Error>"
        return text, {"Content-Type": "application/xml"}

    def send_object(self, stored, describe):
        if not stored:
            return self.refuse(404, "NoSuchKey")
        status, data, headers = 200, stored.data, {"Content-Encoding": stored.encoding, **describe(stored)}
        if wanted := re.fullmatch(
            r"bytes=(\d+)-(\d*)", self.headers["x-ms-range"] or self.headers["Range"] or ""
        ):
            first = int(wanted[1])
            status, data = 206, data[first : int(wanted[2] or len(data)) + 1]
            if not data:
                return self.refuse(416)
            headers["Content-Range"] = f"bytes {first}-{first + len(data) - 1}/{len(stored.data)}"
        with self.server.lock:
            self.server.bytes_sent += len(data) * (self.command == "GET")
        self.send(status, data, headers)

    def store(self, name, status):
        self.server.put(name, self.body)
        self.send(status)

    def page(self, prefix, token, limit=None, objects=None):
        """Return a page's objects by name, its common prefixes, and the next token."""
        objects = self.server.objects if objects is None else objects
        tails = (name.removeprefix(prefix) for name in objects if name.startswith(prefix))
        names = sorted({prefix + "".join(tail.partition("/")[:2]) for tail in tails})
        start = int(token or 0)
        stop = start + min(int(limit or 1000), self.server.page_size)
        folders = [name for name in names[start:stop] if name.endswith("/") and name != prefix]
        files = {name: objects[name] for name in names[start:stop] if name not in folders}
        return files, folders, str(stop) if stop < len(names) else ""

    def log_message(self, *_):
        pass


class S3(Handler):
    def route(self, path):
        cloud, name = self.server, path[1:].partition("/")[2]
        if self.path.endswith("?session"):  # A directory bucket gives keys of its own.
            keys = "".join(
                f"<{key}>dummy</{key}>" for key in ("AccessKeyId", "SecretAccessKey", "SessionToken")
            )
            text = f"<Credentials>{keys}<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
            return "login", lambda: self.send(200, f"<CreateSessionResult>{text}</CreateSessionResult>")
        if "--x-s3" in path and not self.query.get("prefix", "/").endswith("/"):
            return "list", lambda: self.refuse(400, "InvalidRequest")
        if self.command == "PUT":
            return "write", lambda: self.store(name, 200)
        if not name:
            return "list", self.listing
        stored = cloud.history.get(self.query.get("versionId")) or cloud.objects.get(name)
        kind = "stat" if self.command == "HEAD" else "read"
        return kind, lambda: self.send_object(stored, lambda item: {"ETag": f'"{item.md5.hexdigest()}"'})

    def listing(self):
        asked = self.query.get
        files, folders, token = self.page(asked("prefix", ""), asked("continuation-token"), asked("max-keys"))
        text = f"<IsTruncated>{'true' if token else 'false'}</IsTruncated>"
        text += f"<NextContinuationToken>{token}</NextContinuationToken>" * bool(token)
        for name, item in files.items():
            about = f'<Size>{len(item.data)}</Size><ETag>"{item.md5.hexdigest()}"</ETag>'
            text += f"<Contents><Key>{escape(name)}</Key>{about}</Contents>"
        for name in folders:
            text += f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
        self.send(200, f"<ListBucketResult>{text}</ListBucketResult>")


class Google(Handler):
    def explain(self, code, reason):
        return json.dumps({"error": {"message": reason}}), {}

    def route(self, path):
        name = path.partition("/b/box/o")[2][1:]
        if path.startswith("/upload/"):
            return "write", self.upload
        if not name:
            return "list", self.listing
        stored = self.server.objects.get(name)
        if stored and self.query.get("generation", str(stored.generation)) != str(stored.generation):
            stored = self.server.history.get(self.query["generation"])
        if self.query.get("alt") == "media":
            return "read", lambda: self.media(stored)
        return (
            "stat",
            lambda: self.send(200, json.dumps(self.about(name, stored))) if stored else self.refuse(404),
        )

    def about(self, name, item):
        return {
            "name": name,
            "size": str(len(item.data)),
            "generation": str(item.generation),
            "etag": item.revision,
        }

    def upload(self):
        """The body has two parts: the object's metadata, and its content."""
        boundary = b"\n--" + self.headers.get_param("boundary").encode()
        about, data = (part.partition(b"\n\n")[2] for part in self.body.split(boundary)[:2])
        name = json.loads(about)["name"]
        self.send(200, json.dumps(self.about(name, self.server.put(name, data))))

    def media(self, stored):
        if stored and stored.encoding and "gzip" not in self.headers.get("Accept-Encoding", ""):
            return self.send(200, gzip.decompress(stored.data))
        self.send_object(stored, lambda item: {"x-goog-generation": item.generation, "ETag": item.revision})

    def listing(self):
        asked = self.query.get
        files, folders, token = self.page(asked("prefix", ""), asked("pageToken"), asked("maxResults"))
        page = {
            "items": [self.about(*pair) for pair in files.items()],
            "prefixes": folders,
            "nextPageToken": token,
        }
        self.send(200, json.dumps({name: value for name, value in page.items() if value}))


class Azure(Handler):
    def route(self, path):
        cloud, name = self.server, path.removeprefix("/me/box").removeprefix("/")
        if self.command == "PUT":
            return "write", lambda: self.store(name, 201)
        if not name:
            return "list", self.listing
        stored = cloud.history.get(self.query.get("versionid")) or cloud.objects.get(name)
        return "stat" if self.command == "HEAD" else "read", lambda: self.send_object(stored, self.describe)

    def md5(self, item):
        return base64.b64encode(item.md5.digest()).decode() if self.server.gives_md5 else None

    def describe(self, item):
        md5 = "Content-MD5" if self.command == "HEAD" else "x-ms-blob-content-md5"
        return {"ETag": f'"{item.revision}"', "x-ms-blob-type": "BlockBlob", md5: self.md5(item)}

    def listing(self):
        asked, text = self.query.get, ""
        files, folders, token = self.page(asked("prefix", ""), asked("marker"), asked("maxresults"))
        for name, item in files.items():
            about = f"<Etag>{item.revision}</Etag><Content-Length>{len(item.data)}</Content-Length>"
            about += f"<Content-MD5>{self.md5(item) or ''}</Content-MD5><BlobType>BlockBlob</BlobType>"
            about += f"<Last-Modified>{WHEN}</Last-Modified>"
            text += f"<Blob><Name>{escape(name)}</Name><Properties>{about}</Properties></Blob>"
        for name in folders:
            text += f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>"
        text = f"<Blobs>{text}</Blobs><NextMarker>{token}</NextMarker>"
        page = f'<EnumerationResults ContainerName="box">{text}</EnumerationResults>'
        self.send(200, page, {"Content-Type": "application/xml"})


class Hub(Handler):
    """Files are redirected to signed URLs, on another origin, which expire when `signature` changes.

    Such a URL is good only for the range that it was asked with, if any.
    """

    def explain(self, code, reason):
        return json.dumps({"error": reason}), {"X-Error-Message": reason, "X-Error-Code": code}

    def route(self, path):
        cloud = self.server
        if path.startswith("/signed/"):
            return "read", lambda: self.signed(cloud.history.get(path.removeprefix("/signed/")))
        if path.startswith("/large/"):
            cloud.large[path.removeprefix("/large/")] = self.body
            return "write", lambda: self.send(200)
        latest = self.latest()
        cloud.commits.setdefault(latest, dict(cloud.objects))
        method, commit, name = [*path.partition("/me/box/")[2].split("/", 2), "", ""][:3]
        commit = commit if commit in cloud.commits and not cloud.is_mirror else latest
        objects = cloud.commits[commit]
        if self.headers["Authorization"] != f"Bearer {cloud.token}":
            return "stat", lambda: self.refuse(401)
        if path.endswith("/objects/batch"):
            asked = json.loads(self.body)["objects"]
            links = [
                item | {"actions": {"upload": {"href": f"{cloud.url}/large/{item['oid']}"}}} for item in asked
            ]
            return "stat", lambda: self.send(200, json.dumps({"objects": links}))
        if method == "preupload":
            return "stat", self.preupload
        if method == "commit":
            return "commit", self.commit
        if method == "resolve":
            return "redirect", lambda: self.redirect(objects.get(name), commit)
        if method == "tree":
            return "list", lambda: self.listing(name and name + "/", objects)
        if method == "paths-info":
            asked = [name for _, name in parse_qsl(self.body.decode()) if name in objects]
            return "stat", lambda: self.send(
                200, json.dumps([self.about(name, objects[name]) for name in asked])
            )
        return "stat", lambda: self.send(200, json.dumps({"id": "me/box", "sha": commit}))

    def latest(self):
        return hashlib.sha1(
            repr([item.generation for item in self.server.objects.values()]).encode()
        ).hexdigest()

    def preupload(self):
        files = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if file["size"] > 5000 else "regular",
                "shouldIgnore": False,
            }
            for file in json.loads(self.body)["files"]
        ]
        self.send(200, json.dumps({"files": files}))

    def commit(self):
        cloud, (header, *changes) = self.server, map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", self.latest()) != self.latest():
            return self.refuse(412)
        for change in changes:
            file = change["value"]
            if change["key"] == "deletedFile":
                del cloud.objects[file["path"]]
            elif not file["path"].endswith(".ignored"):
                cloud.put(
                    file["path"],
                    cloud.large[file["oid"]] if "oid" in file else base64.b64decode(file["content"]),
                )
        url = f"{cloud.url}/datasets/me/box/commit/{self.latest()}"
        self.send(200, json.dumps({"commitUrl": url, "commitOid": self.latest()}))

    def about(self, name, item):
        lfs = {"oid": item.md5.hexdigest(), "size": len(item.data), "pointerSize": 130}
        return {"type": "file", "path": name, "size": len(item.data), "oid": item.revision, "lfs": lfs}

    def redirect(self, item, commit):
        if not item:
            return self.refuse(404)
        cloud = self.server
        target = f"http://localhost:{cloud.server_port}/signed/{item.generation}"
        target += f"?range={quote(self.headers.get('Range', ''))}&key=%27%2F{cloud.signature}"
        self.send(
            302, "", {"Location": target, "X-Repo-Commit": commit, "X-Linked-Etag": item.md5.hexdigest()}
        )

    def signed(self, stored):
        if self.headers["Authorization"] or not self.path.endswith(f"&key=%27%2F{self.server.signature}"):
            return self.refuse(403)
        if self.query.get("range") not in (None, self.headers["Range"]):
            return self.refuse(403)
        self.send_object(stored, lambda item: {"ETag": f'"content-{item.generation}"'})

    def listing(self, prefix, objects):
        files, folders, token = self.page(prefix, self.query.get("cursor"), objects=objects)
        if prefix and not files and not folders:
            return self.refuse(404, "EntryNotFound")
        items = [{"type": "directory", "path": name[:-1], "oid": "0"} for name in folders]
        link = (
            f'<{self.server.url}{self.path.partition("?")[0]}?cursor={token}>; rel="next"' if token else None
        )
        self.send(200, json.dumps(items + [self.about(*pair) for pair in files.items()]), {"Link": link})


class Web(Handler):
    """It wants a login, compresses its pages if it may, and marks an ETag as weak after an edit."""

    def route(self, path):
        name, objects = path.removeprefix("/box").removeprefix("/"), self.server.objects
        if self.headers["Authorization"] != "Basic " + base64.b64encode(b"me:dummy").decode():
            return "stat", lambda: self.refuse(401)
        if path.endswith("/"):
            return "list", lambda: self.listing(name)
        if any(other.startswith(name and name + "/") for other in objects):
            return "redirect", lambda: self.send(301, "", {"Location": quote(path) + "/"})
        kind = "stat" if self.headers["Range"] == "bytes=0-0" else "read"
        return kind, lambda: self.send_object(objects.get(name), self.describe)

    def describe(self, item):
        return {"ETag": f'{"W/" * bool(item.edits)}"{item.generation}"'}

    def listing(self, prefix):
        tails = (name.removeprefix(prefix) for name in self.server.objects if name.startswith(prefix))
        links = sorted({quote("".join(tail.partition("/")[:2])) for tail in tails})
        if not links:
            return self.refuse(404)
        page = "".join(f'<a href="{link}">x</a>\n' for link in ["../", "?C=N;O=D", *links]).encode()
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            return self.send(
                200, gzip.compress(page), {"Content-Type": "text/html", "Content-Encoding": "gzip"}
            )
        self.send(200, page, {"Content-Type": "text/html"})


HANDLERS = {"s3": S3, "gs": Google, "az": Azure, "hf": Hub, "http": Web}
