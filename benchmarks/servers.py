"""Servers on loopback for slides at addresses: a real SeaweedFS, and a front that adds delay and faults."""

import http.client
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

WEED = shutil.which("weed", path=f"{Path(sys.prefix, 'seaweedfs', 'bin')}{os.pathsep}{os.environ.get('PATH', '')}")
KEY = "made-up-key"
SECRET = "made-up-secret"


def client_settings(endpoint):
    """Variables with which a client asks only that endpoint, and no metadata service."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def _free_ports(count):
    """SeaweedFS also takes each port plus 10,000. All lie below those that the system hands out."""
    while True:
        ports = random.sample(range(11_000, 22_000), count)
        with suppress(OSError), ExitStack() as held:
            for port in (*ports, *(port + 10_000 for port in ports)):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return ports


@contextmanager
def seaweedfs(folder):
    """Yields its port and an s3fs on it. It has the buckets `private` and `public`."""
    import s3fs

    master, volume, filer, port = _free_ports(4)
    folder.mkdir(parents=True, exist_ok=True)
    identities = [
        {"name": "owner", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    options = {
        "dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "master.port": master,
        "volume.port": volume, "filer.port": filer, "master.volumeSizeLimitMB": 256, "volume.max": 40, "s3": "true",
        "s3.port": port, "s3.port.iceberg": 0, "s3.config": folder / "s3.json", "volume.minFreeSpace": 0,
    }  # fmt: skip
    command = [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process:
        try:
            _wait_for(port, process)
            endpoint = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "us-east-1"}}
            files = s3fs.S3FileSystem(key=KEY, secret=SECRET, skip_instance_cache=True, **endpoint)
            for bucket in ("private", "public"):
                files.mkdir(bucket)
            yield port, files
        finally:
            process.kill()


def _wait_for(port, process):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    raise RuntimeError("SeaweedFS did not start")


class Front(ThreadingHTTPServer):
    """Serves a folder, or passes requests on to a port.

    `fault` gets each request, and returns None, "cut", "no ranges", or a status with a body.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, behind, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind = behind
        self.delay = delay
        self.fault = lambda request: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = []
        self.paths = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that hangs up is no error."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    upstream = None

    def do_GET(self):
        time.sleep(self.server.delay)
        self.server.paths.append(self.path)
        fault = self.server.fault(self)
        if fault == "no ranges":
            del self.headers["Range"]
        if isinstance(fault, tuple):
            status = fault[0]
            headers = {}
            body = fault[1].encode()
        elif isinstance(self.server.behind, Path):
            status, headers, body = self._file()
        else:
            status, headers, body = self._passed_on()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            if fault == "cut":
                self.close_connection = True
                body = body[: len(body) // 2]
            self.server.sent.append(self.wfile.write(body))

    do_HEAD = do_GET

    def _file(self):
        path = self.server.behind / unquote(urlsplit(self.path).path).lstrip("/")
        if not path.is_file():
            return 404, {}, b""
        status = path.stat()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        headers = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        if not span:
            return 200, headers, path.read_bytes()
        start = int(span[1])
        last = min(int(span[2]), status.st_size - 1)
        if start > last:
            return 416, {}, b""
        with path.open("rb") as file:
            body = os.pread(file.fileno(), last + 1 - start, start)
        return 206, headers | {"Content-Range": f"bytes {start}-{last}/{status.st_size}"}, body

    def _passed_on(self):
        self.upstream = self.upstream or http.client.HTTPConnection("127.0.0.1", self.server.behind)
        self.upstream.request(self.command, self.path, headers=dict(self.headers))
        answer = self.upstream.getresponse()
        return (
            answer.status,
            {key: value for key, value in answer.getheaders() if key != "Transfer-Encoding"},
            answer.read(),
        )

    def log_message(self, *_):
        pass
