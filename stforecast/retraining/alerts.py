"""Storing a name's alerts, and delivering them to `nightly.webhook`."""

import logging
import re
from datetime import datetime
from html import escape

import pyarrow as pa
import pyarrow.compute as pc

from stforecast.config import Config
from stforecast.errors import CorruptFileError, UserError
from stforecast.settings import compute_hash
from stforecast.storage import Store
from stforecast.storage.alerts import (
    get_alerts_key,
    read_alerts,
    select_open_alerts,
    serialise_alerts,
)
from stforecast.storage.formats import JsonFormat, StoredMetadata
from stforecast.storage.schemas import SCHEMAS
from stforecast.storage.tables import Row, get_table_key, write_table
from stforecast.storage.web import post_json

logger = logging.getLogger(__name__)

EPISODE_COLUMNS = ("location", "channel", "kind")  # at most one episode of each is open
WEBHOOK_TIMEOUT = 10.0  # seconds, including retries
MAX_PAYLOAD_ALERTS = 50
MAX_TEXT_ALERTS = 5
MAX_INACTIVE_IDS = 1000  # of delivered alerts that have closed, and of earlier refusals


class _DeliveryRecord(StoredMetadata, frozen=True):
    delivered_ids: tuple[str, ...] = ()  # of alerts and refused decisions, oldest first


_DELIVERY_FORMAT = JsonFormat(
    version=1, remedy="Open alerts are delivered again.", metadata_type=_DeliveryRecord
)


def store_alerts(store: Store, name: str, alerts: pa.Table, since: datetime) -> pa.Table:
    """Merge detected episodes into the partition of `name`, which is written only if it changes.

    Args:
        store: The output.
        name: The config's name.
        alerts: The detected episodes, with every column of the table except `name`. One that was
            open and still is keeps its stored `start`.
        since: For episodes that ended by this time, the stored rows replace those of `alerts`,
            unless the partition is missing or corrupt. Naive for data without a time zone.

    Returns:
        The open alerts, in the order of `select_open_alerts`.
    """
    schema, key = SCHEMAS["alerts"], get_alerts_key(name)
    rows = alerts.append_column("name", pa.repeat(name, len(alerts)))
    rows = rows.select(schema.names).cast(schema)
    for column in ("observed", "expected"):  # NaN is unequal to itself, so it would force a write
        values = pc.if_else(pc.is_nan(rows[column]), None, rows[column])
        rows = rows.set_column(schema.get_field_index(column), column, values)
    stored = _read_stored_alerts(store, name)
    if stored is not None:
        cutoff, end = pa.scalar(since, schema.field("end").type), pc.field("end")
        parts = [stored.filter(end <= cutoff), rows.filter(end > cutoff)]
        rows = pa.concat_tables([*parts, _restore_open_starts(rows, stored)])
    rows = rows.sort_by([(column, "ascending") for column in ("start", *EPISODE_COLUMNS, "end")])
    if stored is None or not rows.equals(stored):
        write_table(store, "alerts", key, rows.cast(schema))
    return select_open_alerts(rows)


def notify_webhook(store: Store, config: Config, open_alerts: pa.Table, decision: Row) -> None:
    """POST the undelivered alerts and refusal to the webhook, if one is configured.

    A delivery is recorded after it succeeds, so it happens at least once. Any failure is logged,
    without the URL, and is not raised.

    Args:
        store: The output.
        config: The night's config.
        open_alerts: All open alerts of `config.name`.
        decision: The night's decision.
    """
    try:
        if url := config.nightly.get_webhook_url():
            _deliver_notification(store, config.name, url, open_alerts, decision)
    except Exception as error:
        cause = error if isinstance(error, UserError) else type(error).__name__
        logger.warning(f"The webhook notification failed; the next night retries it. {cause}")


def _read_stored_alerts(store: Store, name: str) -> pa.Table | None:
    """Return None if the partition is missing or corrupt."""
    try:
        if store.exists(get_table_key("alerts", get_alerts_key(name))):
            return read_alerts(store, name)
    except CorruptFileError as error:
        logger.warning(f"Replacing the corrupt alerts partition {error.path}")
    return None


def _restore_open_starts(detected: pa.Table, stored: pa.Table) -> pa.Table:
    """Return the open rows of `detected`, with the `start` in `stored` if they were open there."""

    def get_episode_key(row: Row) -> tuple[str | None, ...]:
        return tuple(row[column] for column in EPISODE_COLUMNS)

    starts = {get_episode_key(row): row["start"] for row in select_open_alerts(stored).to_pylist()}
    for row in detected.group_by(EPISODE_COLUMNS).aggregate([("end", "max")]).to_pylist():
        key = get_episode_key(row)
        if key in starts and row["end_max"] and row["end_max"] > starts[key]:
            del starts[key]  # the stored episode has ended, so an open one is a recurrence
    rows = [
        row | {"start": starts.get(get_episode_key(row), row["start"])}
        for row in select_open_alerts(detected).to_pylist()
    ]
    return pa.Table.from_pylist(rows, detected.schema)


def _deliver_notification(
    store: Store, name: str, url: str, open_alerts: pa.Table, decision: Row
) -> None:
    key = f"names/{compute_hash(name)}/delivered.json"
    delivered_ids = dict.fromkeys(_read_delivered_ids(store, key))
    alerts = {
        compute_hash([row[column] for column in (*EPISODE_COLUMNS, "start")]): row
        for row in serialise_alerts(select_open_alerts(open_alerts))
    }
    active_ids = dict.fromkeys(alerts)
    if decision["outcome"] == "refused":
        active_ids[decision["decision"]] = None
    if active_ids.keys() <= delivered_ids.keys():
        return
    new_alerts = [row for id_, row in alerts.items() if id_ not in delivered_ids]
    payload = {
        "name": name,
        "outcome": decision["outcome"],
        "reason": decision["reason"],
        "alerts": new_alerts[:MAX_PAYLOAD_ALERTS],
        "new_alert_count": len(new_alerts),
        "open_alert_count": len(alerts),
    }
    post_json(url, payload | {"text": _format_text(payload)}, WEBHOOK_TIMEOUT)
    inactive_ids = [id_ for id_ in delivered_ids if id_ not in active_ids][-MAX_INACTIVE_IDS:]
    record = _DeliveryRecord(delivered_ids=(*inactive_ids, *active_ids))
    store.write(key, _DELIVERY_FORMAT.serialise_metadata(record))


def _read_delivered_ids(store: Store, key: str) -> tuple[str, ...]:
    try:
        if (content := store.read(key)) is not None:
            return _DELIVERY_FORMAT.parse_metadata(content, store.get_url(key)).delivered_ids
    except CorruptFileError as error:
        logger.warning(str(error))
    return ()


def _format_text(payload: Row) -> str:
    """Summarise `payload` in one line for a chat service."""
    is_simulated = any(row["simulated"] for row in payload["alerts"])
    text = f"stforecast {payload['name'][:80]}{' (simulated data)' * is_simulated}: "
    text += f"{payload['outcome']}."
    if payload["outcome"] == "refused":
        text += f" {payload['reason'][:500]}"
    if new_count := payload["new_alert_count"]:
        descriptions = [
            f"{row['kind']} at {(row['location'] or 'all locations')[:80]}"
            + (f" ({row['channel'][:40]})" if row["channel"] else "")
            for row in payload["alerts"][:MAX_TEXT_ALERTS]
        ] + ["..."] * (new_count > MAX_TEXT_ALERTS)
        text += f" Alerts: {new_count:,} new, {payload['open_alert_count']:,} open: "
        text += ", ".join(descriptions)
    text = "".join(character if character.isprintable() else " " for character in text)
    # Slack parses <...> as a link or mention. Mattermost also parses @name and [text](url).
    return re.sub(r"@|\](?=\()", "\\g<0>\N{ZERO WIDTH SPACE}", escape(text, quote=False))
