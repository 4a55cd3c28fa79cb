"""Forecast rows as JSON and Arrow. Arrow's kernels release the GIL, so other requests proceed."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class JsonRows:
    """Each row of a table as a JSON object. Numbers have float32 precision, as in CSV."""

    def __init__(self, table: pa.Table) -> None:
        pieces: list[pa.Array | pa.Scalar] = []
        for name, column in zip(table.column_names, table.columns, strict=True):
            key = f"{',' if pieces else '{'}{json.dumps(name)}:"
            pieces += [_create_text(key), _encode_column(column.combine_chunks())]
        rows = pc.binary_join_element_wise(*pieces, _create_text("},"), _create_text(""))
        _, offsets, self._text = rows.buffers()
        self._offsets = np.frombuffer(offsets, np.int64, len(rows) + 1)

    def get_text(self, start: int = 0, stop: int = -1) -> pa.Buffer:
        """Return the comma-separated rows from `start` to `stop`, or all, without a copy."""
        return self._text[self._offsets[start] : self._offsets[stop] - 1]


def encode_json(fields: dict[str, object], runs: Sequence[pa.Buffer]) -> bytes:
    """Return `fields` and, as `rows`, results of `JsonRows.get_text`."""
    return b'%b, "rows": [%b]}' % (json.dumps(fields)[:-1].encode(), b",".join(runs))


def encode_arrow(table: pa.Table, metadata: dict[str, str]) -> bytes:
    """Return an IPC stream whose schema has `metadata`."""
    sink, table = pa.BufferOutputStream(), table.replace_schema_metadata(metadata)
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def _create_text(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())


def _encode_column(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        texts = pc.if_else(pc.is_finite(column), column, None).cast(pa.float32())
    elif pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        texts = column
    else:
        encoded = column.dictionary_encode()
        values = encoded.dictionary.to_pylist()
        distinct = list(map(json.JSONEncoder(default=lambda time: time.isoformat()).encode, values))
        texts = pa.array(distinct, pa.large_string()).take(encoded.indices)
    return texts.cast(pa.large_string()).fill_null("null")
