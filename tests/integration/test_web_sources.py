"""Inputs from a web server on loopback."""

import hashlib
import threading
import time
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from stforecast import UserError, api
from stforecast.config import load_config
from stforecast.errors import InvalidSourceError, StorageError
from stforecast.storage import open_file, open_store, read_file, retry, web
from tests.support import find_free_port
from tests.support.faulty_proxy import FAULTS, FaultyProxy


class DelayingHandler(BaseHTTPRequestHandler):
    """Sends `server.content` in ten chunks, with the delays in `server.delays` between them."""

    def do_GET(self):
        server, content = self.server, self.server.content
        server.requests.append((self.path, self.headers["Authorization"]))
        if self.path == "/absent":
            self.send_error(404)
            return
        self.send_response(302 if self.path == "/redirect" else 200)
        self.send_header("Location", "/a%2Fb?key=%2F%7E")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        chunk_size = len(content) // 10 + 1
        with suppress(ConnectionError):  # the client has timed out
            for offset in range(0, len(content), chunk_size):
                self.wfile.write(content[offset : offset + chunk_size])
                time.sleep(server.delays.pop(0) if server.delays else 0)

    def log_message(self, *arguments):
        """Requests are recorded in `server.requests`."""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "MAX_DELAY", 0.001)
    for name in ("http_proxy", "no_proxy", "HTTP_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), DelayingHandler) as server:
        server.content, server.requests, server.delays = b"0123456789" * 100, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_download_is_retried(server, fault):
    with FaultyProxy(server.url, failure_rate=1, faults=[fault], max_faults=3) as proxy:
        assert open_file(f"{proxy.url}/file").read() == server.content
    assert proxy.injected[fault] == 3


def test_a_missing_file_is_not_retried(server):
    with pytest.raises(InvalidSourceError, match="no such file"):
        read_file(f"{server.url}/absent")
    assert len(server.requests) == 1


def test_a_wrong_port_fails_quickly_and_hides_credentials(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_RESPONSE_TIMEOUT", 0.2)
    with pytest.raises(StorageError, match=r"Cannot read .*Check the URL") as raised:
        read_file(f"http://me:secret@127.0.0.1:{find_free_port()}/file?key=secret")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(("delays", "request_count"), [([0.15] * 10, 1), ([0, 2], 2)])
def test_only_a_stall_times_out(server, monkeypatch, delays, request_count):
    monkeypatch.setattr(web, "STALL_TIMEOUT", 1)
    server.delays = list(delays)
    assert read_file(f"{server.url}/file") == server.content
    assert len(server.requests) == request_count


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [
        ("/a%2fb.csv?credential=a%2Fb%7E&s=c%3D+d", "/a%2fb.csv?credential=a%2Fb%7E&s=c%3D+d"),
        ("/redirect", "/a%2Fb?key=%2F%7E"),
        ("/Köln 100%.csv#top", "/K%C3%B6ln%20100%25.csv"),
    ],
)
def test_percent_encoding_of_a_url_is_preserved(server, path, expected_path):
    read_file(server.url + path)
    assert server.requests[-1][0] == expected_path


def test_a_password_in_the_url_is_sent(server):
    read_file(server.url.replace("//", "//me:p%40ss@"))
    assert server.requests[0][1] == f"Basic {b64encode(b'me:p@ss').decode()}"


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url)
    url = f"http://127.0.0.1:{find_free_port()}/file"
    assert read_file(url) == server.content and server.requests[0][0] == url


@pytest.mark.parametrize("source", ["web", "s3"])
def test_a_checksum_is_verified_and_stored_without_credentials(server, config, request, source):
    server.content = Path(config["data"]["readings"]).read_bytes()
    name = f"{server.url}/counts.npz"
    url, checksum = f"{name}?key=secret", hashlib.sha256(server.content).hexdigest()
    if source == "s3":
        store = open_store(request.getfixturevalue("bucket"))
        store.write("counts.npz", server.content)
        name = url = store.get_url("counts.npz")

    override = f"data.readings={url}#sha256={checksum}"
    assert api.ingest(config, override) == api.ingest(config)
    stored_config = load_config(config, [override]).dump_for_training()
    assert stored_config["data"]["readings"] == [f"{name}#sha256={checksum}"]
    with pytest.raises(InvalidSourceError, match=f"^{name} has the SHA-256 checksum {checksum}"):
        api.ingest(config, f"data.readings={url}#sha256={'0' * 64}")


@pytest.mark.parametrize(
    "fragment", ["sha256=", "sha256=abc", f"md5={'0' * 32}", "sha256:abc", "0" * 64]
)
def test_a_malformed_checksum_is_a_config_error(config, fragment):
    with pytest.raises(UserError, match=r"data\.graph: .*64 hexadecimal digits"):
        load_config(config, [f"data.graph=http://127.0.0.1/roads.csv#{fragment}"])


def test_paths_in_a_signed_config_are_relative_to_its_directory(server):
    server.content = b"data: {readings: counts.csv}"
    config = load_config(f"{server.url}/configs/city.yaml?key=a/b")
    assert (config.name, config.data.readings) == ("city", (f"{server.url}/configs/counts.csv",))
