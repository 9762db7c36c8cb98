"""Servers on loopback: files with ranges, tokens and faults, a small STAC API, and S3."""

import json
import random
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

SECRET = "s3cr3t"
FAULTS = (429, 503, "reset", "cut")
_CONFORMS = [f"https://api.stacspec.org/v1.0.0/{name}" for name in ("core", "item-search")]


class Served(NamedTuple):
    path: str
    outcome: int | str
    size: int
    start: float
    end: float


class Server(ThreadingHTTPServer):
    """Serves ``folder`` at /files, ``pages`` at /stac/search and tokens at /token.

    With ``upstream``, it passes all else on to that port, through the same faults.
    """

    request_queue_size = 128

    def __init__(self, folder, upstream=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.upstream = Path(folder), upstream
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log, self.searches, self.pages, self.headers_seen = [], [], [[]], []
        self.fault_rate, self.delay, self.ranges = 0.0, 0.0, True
        self.broken = {}  # From part of a path to its status.
        self.script = []  # Answers (status, headers, content) for the next requests.
        self.token_uses = None  # How many requests a token lasts; None needs no token.
        self.tokens = []  # The uses left of each.
        self.token_seconds = 2700
        self.random = random.Random(0)

    def handle_error(self, *_):
        """Clients get killed here."""

    def files_read(self):
        return {served.path for served in self.log if served.path.startswith("/files/")}

    def new_token(self):
        self.tokens.append(self.token_uses)
        return f"se=later&sig={SECRET}{len(self.tokens) - 1}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _handle(self):
        server, url, start = self.server, urlsplit(self.path), time.perf_counter()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, query = unquote(url.path), parse_qs(url.query)
        server.headers_seen.append(dict(self.headers))
        time.sleep(server.delay)
        fault = next((status for part, status in server.broken.items() if part in path), None)
        if server.random.random() < server.fault_rate:
            fault = server.random.choice(FAULTS)
        if server.script:
            status, headers, content = server.script.pop(0)
        elif isinstance(fault, int):
            status, headers, content = fault, {}, b""
        else:
            status, headers, content = self._answer(path, query, body)
        server.log.append(Served(path, fault or status, len(content), start, time.perf_counter()))
        if fault != "reset":
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        if fault in ("reset", "cut"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _handle

    def _answer(self, path, query, body):
        server = self.server
        if server.upstream:
            return self._forward(body)
        if path.startswith("/files/"):
            return self._file(server.folder / path.removeprefix("/files/"), query)
        if path.startswith("/token/"):
            expiry = datetime.fromtimestamp(time.time() + server.token_seconds, UTC)
            content = {"token": server.new_token(), "msft:expiry": f"{expiry:%Y-%m-%dT%H:%M:%S}Z"}
        elif path == "/stac/search":
            content = self._page(json.loads(body))
        elif path.rstrip("/") == "/stac":
            link = {"rel": "search", "href": f"{server.url}/stac/search", "method": "POST"}
            content = {"type": "Catalog", "id": "test", "description": "test"}
            content |= {"stac_version": "1.0.0", "conformsTo": _CONFORMS}
            content["links"] = [link | {"type": "application/geo+json"}]
        else:
            return 404, {}, b""
        return 200, {"Content-Type": "application/json"}, json.dumps(content).encode()

    def _file(self, path, query):
        server = self.server
        if server.token_uses is not None:
            number = query.get("sig", [""])[0].removeprefix(SECRET)
            if not number or server.tokens[int(number)] <= 0:
                return 403, {}, b""
            server.tokens[int(number)] -= 1
        if not path.is_file():
            return 404, {}, b""
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (asked and server.ranges):
            return 200, {}, path.read_bytes()
        first, size = int(asked[1]), path.stat().st_size
        with path.open("rb") as file:
            file.seek(first)
            content = file.read(int(asked[2]) + 1 - first)
        return 206, {"Content-Range": f"bytes {first}-{first + len(content) - 1}/{size}"}, content

    def _page(self, search):
        """It filters nothing. A number in place of a page sends the client back to that page."""
        self.server.searches.append(search)
        pages, number = self.server.pages, search.get("page", 0)
        links = []
        if number + 1 < len(pages):
            after = pages[number + 1] if isinstance(pages[number + 1], int) else number + 1
            link = {"rel": "next", "href": f"{self.server.url}/stac/search", "method": "POST"}
            links.append(link | {"body": {"page": after}, "merge": True})
        return {"type": "FeatureCollection", "features": pages[number], "links": links}

    def _forward(self, body):
        connection = HTTPConnection("127.0.0.1", self.server.upstream)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        connection.request(self.command, self.path, body, headers)
        with connection.getresponse() as response:
            dropped = ("connection", "transfer-encoding")
            kept = {k.title(): v for k, v in response.getheaders() if k.lower() not in dropped}
            answer = response.status, kept, response.read()
        connection.close()
        return answer


@contextmanager
def serving(folder, upstream=None):
    with Server(folder, upstream) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serving_apart(folder):
    """Give the URL of a server in another process. GDAL holds the GIL while it waits for one."""
    code = "import sys, tests.servers as t; s = t.Server(sys.argv[1]); "
    code += "print(s.url); s.serve_forever()"
    command, root = [sys.executable, "-uc", code, folder], Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
