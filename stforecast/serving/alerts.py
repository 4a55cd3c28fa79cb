"""The alerts of a live forecast's readings."""

import pyarrow as pa
import pyarrow.compute as pc

from stforecast.faults.detection import Faults
from stforecast.faults.episodes import build_alerts
from stforecast.storage.schemas import SCHEMAS
from stforecast.storage.tables import concatenate_partitions


def combine_alerts(name: str, faults: Faults, unusual_traffic: pa.Table) -> pa.Table:
    """Return the alerts of `faults` and the open `unusual_traffic`, as rows of `alerts`."""
    detected, panel = build_alerts(faults), faults.panel
    constants = {
        "name": name,
        "kind": "unusual_traffic",
        "end": None,
        "timezone": panel.timeline.timezone,
        "simulated": panel.simulated,
    }
    # Fault detection reports lasting changes as unusual traffic too. Each series gets one alert.
    is_traffic, keys = pc.equal(detected["kind"], "unusual_traffic"), ["location", "channel"]
    lasting = detected.filter(pc.and_(is_traffic, detected["end"].is_null()))
    if lasting and unusual_traffic:
        lasting = lasting.join(
            unusual_traffic.select(keys), keys, join_type="left anti", use_threads=False
        )
    schema = SCHEMAS["alerts"]

    def complete_columns(table: pa.Table) -> pa.Table:
        columns = [
            table[field.name]
            if field.name in table.column_names
            else pa.repeat(pa.scalar(constants[field.name], field.type), len(table))
            for field in schema
        ]
        return pa.table(columns, schema.names).cast(schema)

    tables = detected.filter(pc.invert(is_traffic)), lasting, unusual_traffic
    return concatenate_partitions("alerts", [complete_columns(table) for table in tables if table])
