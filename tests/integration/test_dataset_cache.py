"""Downloads of named data sets from a mirror on loopback, and known scores on their real files."""

import hashlib
import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from stforecast.config import load_config
from stforecast.data.splits import split_panel
from stforecast.datasets.cache import fetch_source_files
from stforecast.datasets.catalogue import SourceFile
from stforecast.errors import InvalidSourceError, StorageError
from stforecast.ingest import read_data
from stforecast.storage import retry
from tests.support import find_free_port, run_command

CONTENT = b"1 2\n3 4\n"
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


class RecordingHandler(SimpleHTTPRequestHandler):
    def log_request(self, *arguments):
        self.server.paths.append(self.path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STFORECAST_DATASETS", str(tmp_path / "cache"))
    for name in ("STFORECAST_DATASET_MIRROR", "http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def server(tmp_path):
    (directory := tmp_path / "served").mkdir()
    (directory / "a.csv").write_bytes(CONTENT)
    handler = partial(RecordingHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.paths = f"http://127.0.0.1:{server.server_port}", []
        server.directory = directory
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def list_content_files(directory):
    return [path.name for path in directory.rglob("*") if path.suffix not in ("", ".lock")]


def test_concurrent_and_later_jobs_share_one_download(cache, server):
    sources = {"set/a.csv": SourceFile(url=f"{server.url}/a.csv", checksum=CHECKSUM)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch_source_files, [sources] * 8))
    assert server.paths == ["/a.csv"] and (cache / "set" / "a.csv").read_bytes() == CONTENT


def test_download_with_another_checksum_is_discarded(cache, server):
    (server.directory / "a.csv").write_bytes(CONTENT[:-2])
    with pytest.raises(InvalidSourceError, match=f"but {CHECKSUM} is expected"):
        fetch_source_files({"set/a.csv": SourceFile(url=f"{server.url}/a.csv", checksum=CHECKSUM)})
    assert list_content_files(cache) == []


def test_changed_file_in_the_cache_is_rejected_and_kept(cache):
    checksum = f"md5:{hashlib.md5(CONTENT).hexdigest()}"
    sources, path = {"a.csv": SourceFile(page="a page", checksum=checksum)}, cache / "a.csv"
    cache.mkdir()
    path.write_bytes(CONTENT)
    fetch_source_files(sources)
    path.write_bytes(b"edited")
    with pytest.raises(InvalidSourceError, match=f"the published file has {checksum}. Delete it"):
        fetch_source_files(sources)
    assert path.read_bytes() == b"edited"


def test_unreachable_host_gives_the_path_and_url_of_every_file(cache, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_RESPONSE_TIMEOUT", 0)
    monkeypatch.setenv(
        "STFORECAST_DATASET_MIRROR", f"http://me:secret@127.0.0.1:{find_free_port()}"
    )
    with pytest.raises(StorageError) as raised:
        read_data(load_config(None, ["data.dataset=pems08"]).data)
    for name in ("PEMS08.npz", "PEMS08.csv"):
        assert f"{cache}/pems08/{name}\n    from https://" in str(raised.value)
    assert "secret" not in str(raised.value) and list_content_files(cache) == []


def test_taxi_nyc_from_a_mirror_has_the_known_score(cache, server, public_data, monkeypatch):
    shutil.copytree(public_data / "taxi-nyc", server.directory / "taxinyc")
    monkeypatch.setenv("STFORECAST_DATASET_MIRROR", server.url)
    config = load_config(None, ["data.dataset=taxinyc"])
    panel = read_data(config.data).panel
    origins = split_panel(panel, config.split, config.horizon, (0, 1))[2].origins
    last_value_errors = panel.values[origins + 1].astype(float) - panel.values[origins]
    assert round(np.sqrt(np.mean(last_value_errors**2)), 3) == 130.893
    assert len(server.paths) == 6


def test_datasets_command_lists_the_catalogue_without_torch(cache):
    code = "import sys; sys.modules['torch'] = None; from stforecast.cli.commands import app; app()"
    result = run_command(sys.executable, "-c", code, "datasets", "--json")
    statuses = {entry["name"]: entry["status"] for entry in json.loads(result.stdout)["datasets"]}
    assert (len(statuses), statuses["pems08"], statuses["taxibj"]) == (15, "downloadable", "manual")
    assert not cache.exists()
