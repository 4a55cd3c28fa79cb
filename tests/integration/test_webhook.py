"""Delivery of alerts to an HTTP server on loopback."""

import asyncio
import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from stforecast.config import load_config
from stforecast.errors import ConfigError
from stforecast.retraining import alerts
from stforecast.storage import open_store
from tests.support import find_free_port
from tests.support.result_factories import START_TIME, build_detected_alerts, create_alert

TOKEN = "T0KEN"
PUBLISHED = {"decision": "d1", "outcome": "published", "reason": "The candidate won."}
UNCHANGED = {"outcome": "unchanged", "reason": "This night is already complete."}
REFUSED = {"decision": "d2", "outcome": "refused", "reason": "The export is late."}


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["Content-Type"]) == (f"/{TOKEN}", "application/json")
        self.server.payloads.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status is None:  # no response
            self.server.stopped.wait()
            return
        self.send_response(status)
        self.send_header("Location", self.path)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.payloads, server.statuses, server.stopped = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/{TOKEN}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.stopped.set()
        server.shutdown()


@pytest.fixture
def send_notification(server, config, caplog, monkeypatch):
    """Return a function that stores alerts and notifies, and checks that TOKEN is not disclosed."""
    monkeypatch.setattr(logging.getLogger("stforecast"), "propagate", True)
    caplog.set_level(logging.DEBUG)

    def store_and_notify(decision, *rows, nightly=None):
        nightly = {"webhook": server.url} if nightly is None else nightly
        settings = load_config(config | {"name": "city", "nightly": nightly})
        store = open_store(settings.output)
        open_alerts = alerts.store_alerts(store, "city", build_detected_alerts(*rows), START_TIME)
        alerts.notify_webhook(store, settings, open_alerts, decision)
        files = [path for path in Path(store.root).rglob("*") if path.is_file()]
        assert TOKEN not in caplog.text + str([path.read_bytes() for path in files])

    return store_and_notify


def test_each_alert_is_delivered_once(server, send_notification):
    first, second = create_alert("a", observed=0, expected=40), create_alert(None, "missing", 3)
    send_notification(PUBLISHED)
    send_notification(PUBLISHED, first)
    send_notification(UNCHANGED, first | {"observed": 1})
    assert len(server.payloads) == 1
    send_notification(PUBLISHED, first, second)
    assert server.payloads[1:] == [
        {
            "name": "city",
            "outcome": "published",
            "reason": "The candidate won.",
            "alerts": [
                {"name": "city", "location": None, "channel": "flow", "kind": "missing"}
                | {"start": "2024-05-01T03:00:00"}
                | dict.fromkeys(["end", "observed", "expected", "timezone", "simulated"])
            ],
            "new_alert_count": 1,
            "open_alert_count": 2,
            "text": "stforecast city: published. Alerts: 1 new, 2 open: "
            "missing at all locations (flow)",
        }
    ]


def test_each_refusal_is_delivered_once(server, send_notification):
    for decision in (REFUSED, REFUSED, REFUSED | {"decision": "d3"}, REFUSED):
        send_notification(decision)
    texts = [payload["text"] for payload in server.payloads]
    assert texts == ["stforecast city: refused. The export is late."] * 2


@pytest.mark.parametrize("status", [404, 302, 307])
def test_failed_delivery_is_retried_next_night(server, send_notification, caplog, status):
    server.statuses = [status]
    send_notification(PUBLISHED, create_alert("a"))
    assert len(server.payloads) == 1 and f"HTTP status {status}" in caplog.text
    for _ in range(2):
        send_notification(UNCHANGED, create_alert("a"))
    assert [payload["new_alert_count"] for payload in server.payloads] == [1, 1]


def test_transient_status_is_retried_immediately(server, send_notification, caplog):
    server.statuses = [503, 429]
    send_notification(REFUSED)
    assert len(server.payloads) == 3 and "failed" not in caplog.text


@pytest.mark.parametrize("statuses", [[None], [503] * 20], ids=["no_response", "outage"])
def test_timeout_includes_retries(server, send_notification, caplog, monkeypatch, statuses):
    monkeypatch.setattr(alerts, "WEBHOOK_TIMEOUT", 0.5)
    server.statuses, start_time = list(statuses), time.monotonic()
    send_notification(REFUSED)
    assert time.monotonic() - start_time < 5 and "notification failed" in caplog.text


@pytest.mark.parametrize("port", [None, 99_999], ids=["closed", "invalid"])
def test_connection_error_is_logged(send_notification, caplog, monkeypatch, port):
    monkeypatch.setattr(alerts, "WEBHOOK_TIMEOUT", 0.5)
    url = f"http://127.0.0.1:{port or find_free_port()}/{TOKEN}"
    send_notification(REFUSED, nightly={"webhook": url})
    assert "no valid response" in caplog.text


def test_delivery_works_inside_an_event_loop(server, send_notification):
    async def run_notebook_cell():
        send_notification(REFUSED)

    asyncio.run(run_notebook_cell())
    assert len(server.payloads) == 1


def test_corrupt_delivery_record_is_replaced(server, send_notification, config):
    send_notification(REFUSED)
    next(Path(config["output"]).rglob("delivered.json")).write_text("{")
    for _ in range(2):
        send_notification(REFUSED)
    assert len(server.payloads) == 2


def test_payload_is_bounded_and_text_is_escaped(server, send_notification):
    location = "<!channel>\n@all & [a](b)"
    rows = [create_alert(location, start=1), *(create_alert(str(index)) for index in range(200))]
    for _ in range(2):
        send_notification(PUBLISHED, *rows)
    (payload,) = server.payloads
    assert (len(payload["alerts"]), payload["new_alert_count"]) == (50, 201)
    assert payload["alerts"][0]["location"] == location
    assert "stuck at &lt;!channel&gt; @\u200ball &amp; [a]\u200b(b) (flow)" in payload["text"]
    assert payload["text"].count("stuck") == 5 and payload["text"].endswith(", ...")


def test_environment_variable_is_the_default(server, send_notification, monkeypatch, caplog):
    send_notification(REFUSED, nightly={})
    monkeypatch.setenv("STFORECAST_WEBHOOK", TOKEN)
    send_notification(REFUSED, nightly={})
    assert "STFORECAST_WEBHOOK must be an http:// or https:// URL" in caplog.text
    monkeypatch.setenv("STFORECAST_WEBHOOK", server.url)
    send_notification(REFUSED, nightly={"webhook": None})
    assert not server.payloads
    send_notification(REFUSED, nightly={})
    assert len(server.payloads) == 1


def test_url_is_not_in_serialised_configs_or_errors(server, config):
    settings = load_config(config, [f"nightly.webhook={server.url}"]).with_changes({})
    assert settings.nightly.get_webhook_url() == server.url
    assert settings.dump_for_training()["nightly"] == {}
    assert TOKEN not in repr(settings) + settings.model_dump_json()
    for value in (TOKEN, f"[{server.url}]"):
        with pytest.raises(ConfigError) as error:
            load_config(config, [f"nightly.webhook={value}"])
        assert str(error.value) == "nightly.webhook: must be an http:// or https:// URL"
