"""An HTTP proxy on loopback that injects failures in front of MinIO or a web server.

with FaultyProxy(os.environ["AWS_ENDPOINT_URL"], failure_rate=0.1) as proxy:
    subprocess.run(command, env=os.environ | {"AWS_ENDPOINT_URL": proxy.url})
assert proxy.injected.total() > 0
"""

import random
import sys
import threading
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

# With "500" and "503" the upstream server never sees the request. With the others, it executes it.
FAULTS = ("500", "503", "cut_before_response", "cut_in_body")
S3_ERROR_CODES = {"500": "InternalError", "503": "ServiceUnavailable"}


class FaultyProxy(ThreadingHTTPServer):
    """Forwards requests unchanged, so that their S3 signatures stay valid.

    Each argument but `upstream_url` and `seed` is an attribute that may be changed while it runs.

    Args:
        upstream_url: The server behind the proxy, such as http://127.0.0.1:9000.
        failure_rate: The probability that a matching request fails.
        seed: Fixes the sequence of faults. Concurrent requests draw from it in arrival order.
        faults: The kinds of fault to draw from, a subset of `FAULTS`.
        matches: Takes a request's method and path with its query; only matching requests fail.
        max_faults: After this many faults, all requests succeed.

    Attributes:
        url: The address to give to clients.
        requests: The method and path of every request received.
        injected: The number of faults of each kind.
    """

    request_queue_size = 128

    def __init__(
        self,
        upstream_url,
        failure_rate=0.1,
        seed=0,
        faults=FAULTS,
        matches=lambda method, path: True,
        max_faults=float("inf"),
    ):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_address = urlsplit(upstream_url).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failure_rate, self.faults = failure_rate, faults
        self.matches, self.max_faults = matches, max_faults
        self.requests, self.injected = [], Counter()
        self._random, self._lock = random.Random(seed), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def draw_fault(self, method, path):
        with self._lock:
            self.requests.append((method, path))
            may_fail = self.injected.total() < self.max_faults and self.matches(method, path)
            if not may_fail or self._random.random() >= self.failure_rate:
                return None
            fault = self._random.choice(self.faults)
            self.injected[fault] += 1
            return fault

    def handle_error(self, request, client_address):
        if not isinstance(
            sys.exception(), ConnectionError
        ):  # a client or the upstream disconnected
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        request_body = self.read_request_body()
        fault = self.server.draw_fault(self.command, self.path)
        if fault in S3_ERROR_CODES:
            error = f"<Error><Code>{S3_ERROR_CODES[fault]}</Code><Message>Injected {fault}"
            status, headers, body = int(fault), {}, f"{error}</Message></Error>".encode()
        else:
            status, headers, body = self.forward_request(request_body)
        if fault in ("cut_before_response", "cut_in_body"):
            self.close_connection = True
            if fault == "cut_before_response" or not body:
                return
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "cut_in_body" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def read_request_body(self):
        """Read the body, preserving the framing of chunked transfer encoding."""
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = [self.rfile.readline()]
        while size := int(chunks[-1].partition(b";")[0], 16):
            chunks += [self.rfile.read(size + 2), self.rfile.readline()]
        while chunks[-1].strip():  # trailers, up to an empty line
            chunks.append(self.rfile.readline())
        return b"".join(chunks)

    def forward_request(self, body):
        with closing(HTTPConnection(self.server.upstream_address, timeout=60)) as upstream:
            upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
            for name, value in self.headers.items():
                upstream.putheader(name, value)
            upstream.endheaders(body)
            response = upstream.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            return response.status, headers, response.read()

    def log_message(self, *arguments):
        """Requests are recorded in `FaultyProxy.requests`, not on stderr."""
