"""Failures of the process that writes the server's report."""

import asyncio
import sys
from types import SimpleNamespace

import pytest
from fastapi import HTTPException

from stforecast.serving import report
from stforecast.storage import open_store


def request_failing_report(output):
    service = SimpleNamespace(
        config=SimpleNamespace(name="city"),
        store=open_store(str(output)),
        model=None,
        pointer_version="",
    )
    with pytest.raises(HTTPException) as raised:
        asyncio.run(report.ReportCache(service).get_or_render())
    assert raised.value.status_code == 503
    return raised.value.detail


def test_traceback_is_logged_and_not_sent(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(report, "COMMAND", [sys.executable, "-c", "1 / 0"])
    message = request_failing_report(tmp_path)
    assert "exited with the code 1" in message and "ZeroDivisionError" not in message
    assert "ZeroDivisionError" in caplog.text


def test_process_that_cannot_start_gives_503(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "COMMAND", [str(tmp_path / "absent")])
    assert "cannot be run" in request_failing_report(tmp_path)


def test_timeout_gives_503(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "COMMAND", [sys.executable, "-c", "import time; time.sleep(600)"])
    monkeypatch.setattr(report, "TIMEOUT", 0.1)
    assert "did not finish within 0.1 s" in request_failing_report(tmp_path)
