"""A stand-in for Cloud Storage's JSON API on loopback, for the real clients to talk to.

As in the real one, there are only objects: a folder is a prefix that some name has. Writes are
whole, each has a new generation that requests may depend on, and listings come in pages.
"""

import base64
import datetime
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"
PAGE = 50
ROUTE = re.compile(
    r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?(?:/moveTo/o/(.+))?"
)


class Object(NamedTuple):
    data: bytes
    resource: dict


class Refused(Exception):
    """Holds a status and a message."""


class CloudStorage(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.requests = {}, {}, []
        self.forbidden = ""  # A pattern of the names that may not be written.
        self.lock, self.generations = threading.RLock(), itertools.count(10**15)

    def environment(self, empty_folder):
        """Return what points every client here, with no credentials and no search for any."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.host}",
            "FSSPEC_GCS": '{"token": "anon"}',
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.host}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            "GOOGLE_APPLICATION_CREDENTIALS": "",
            "CLOUDSDK_CONFIG": str(empty_folder),
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
            # Were a client to probe in spite of that, it would show in `requests`.
            **{f"GCE_METADATA_{name}": self.host for name in ("HOST", "ROOT", "IP")},
        }

    def put(self, name, data, metadata=None):
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
        resource = {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(data)),
            "generation": str(next(self.generations)),
            "metageneration": "1",
            "timeCreated": now,
            "updated": now,
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode(),
            **({"metadata": metadata} if metadata else {}),
        }
        with self.lock:
            self.objects[name] = Object(data, resource)
        return resource

    def names(self, pattern):
        with self.lock:
            return sorted(name for name in self.objects if re.fullmatch(pattern, name))

    def handle_error(self, request, address):
        """Clients are killed in the middle of requests."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        url, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        self.query, self.body = dict(parse_qsl(url.query)), self.rfile.read(length)
        if len(self.body) < length:  # An upload that is cut off leaves nothing.
            raise ConnectionError
        try:
            with self.server.lock:
                self.server.requests.append(f"{self.command} {unquote(self.path)}")
                status, content, headers = self.route(url.path)
        except Refused as refusal:
            status, message = refusal.args
            content, headers = {"error": {"code": status, "message": message}}, {}
        if status == 304:  # It has no body. One would be read as the start of the next answer.
            content = b""
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def route(self, path):
        match = ROUTE.fullmatch(path)
        if not match or match[1] != BUCKET:
            raise Refused(404, "The specified bucket does not exist.")
        name, target = (unquote(each or "") for each in match.group(3, 4))
        if not match[2]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}, {}
        if not name:
            return (200, self.listing(), {}) if self.command == "GET" else self.upload()
        if name not in self.server.objects:
            raise Refused(404, f"No such object: {BUCKET}/{name}")
        self.check_generation(name, self.query)
        stored = self.server.objects[name]
        if self.query.get("generation") not in (None, stored.resource["generation"]):
            raise Refused(404, f"No such object: {BUCKET}/{name}")
        if self.command == "GET":
            media = self.query.get("alt") == "media"
            return self.download(stored) if media else (200, stored.resource, {})
        del self.server.objects[name]
        return (200, self.server.put(target, stored.data), {}) if target else (204, b"", {})

    def check_generation(self, name, query):
        stored = self.server.objects.get(name)
        generation = stored.resource["generation"] if stored else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            raise Refused(412, "At least one of the pre-conditions you specified did not hold.")
        if query.get("ifGenerationNotMatch") == generation:
            raise Refused(304, "")

    def listing(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        entries = {}
        for name, stored in self.server.objects.items():
            start, end = self.query.get("startOffset", ""), self.query.get("endOffset", "\uffff")
            if name.startswith(prefix) and start <= name < end:
                head, found, _ = name.removeprefix(prefix).partition(delimiter or "\0")
                entries[prefix + head + found] = None if found else stored.resource
        rest = sorted(name for name in entries if name > self.query.get("pageToken", ""))
        page = rest[: min(PAGE, int(self.query.get("maxResults", PAGE)))]
        content = {
            "kind": "storage#objects",
            "items": [entries[name] for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page[-1] if len(page) < len(rest) else None,
        }
        return {key: value for key, value in content.items() if value}

    def download(self, stored):
        size = len(stored.data)
        headers = {
            f"x-goog-{key}": stored.resource[key] for key in ("generation", "metageneration")
        }
        if "Range" not in self.headers:
            return 200, stored.data, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(size - int(last), 0)
        stop = min(int(last) + 1, size) if first and last else size
        if start >= size:
            raise Refused(416, "The requested range cannot be satisfied.")
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return 206, stored.data[start:stop], headers

    def upload(self):
        if "upload_id" in self.query:
            query, resource, data = self.server.uploads[self.query["upload_id"]]
            data += self.body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
            del self.server.uploads[self.query["upload_id"]]
        elif self.query["uploadType"] == "resumable":
            key = str(next(self.server.generations))
            self.server.uploads[key] = self.query, json.loads(self.body or "{}"), bytearray()
            place = f"http://{self.server.host}/upload/storage/v1/b/{BUCKET}/o?upload_id={key}"
            return 200, b"", {"Location": place}
        elif self.query["uploadType"] == "multipart":
            boundary = re.escape(self.headers.get_boundary().encode())
            newline = b"\r\n" if self.body.split(b"\n")[0].endswith(b"\r") else b"\n"
            parts = re.split(newline + b"--" + boundary, self.body)[:2]
            head, data = (part.split(2 * newline, 1)[1] for part in parts)
            query, resource = self.query, json.loads(head)
        else:
            query, resource, data = self.query, {}, self.body
        name = resource.get("name") or query["name"]
        self.check_generation(name, query)
        if self.server.forbidden and re.fullmatch(self.server.forbidden, name):
            raise Refused(403, "The caller may not create this object.")
        return 200, self.server.put(name, bytes(data), resource.get("metadata")), {}
