"""The result tables: Parquet datasets in which each partition is one atomically replaced file."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stforecast.storage.rows import Row, convert_to_rows
from stforecast.storage.schemas import COLUMN_DEFAULTS, SCHEMAS, TABLE_FORMAT
from stforecast.storage.store import S3Store, Store

ALL_STEPS = 0
ALL_CHANNELS = "all"
ALL_DIMENSIONS = "all"  # marks the overall rows of `backtests`
BASE_VARIANT = "base"  # a study's variant that changes no setting
SCORED_STATUSES = ("finished", "diverged")  # of runs that have scores and a model
EXCLUDED_STATUSES = ("failed", "diverged")  # of ended runs that no mean includes

T = TypeVar("T")


def select_aggregate_rows(rows: list[Row]) -> list[Row]:
    """Return the rows that pool all steps and all target channels."""
    pooled = [row for row in rows if row["step"] == ALL_STEPS]
    return [row for row in pooled if row["channel"] == ALL_CHANNELS] or pooled


class StudyId(NamedTuple):
    name: str
    tag: str  # a prefix of the study's partition key

    def __str__(self) -> str:
        return f"{self.name}-{self.tag}"

    @classmethod
    def parse(cls, study_id: str) -> "StudyId":
        name, _, tag = study_id.rpartition("-")
        return cls(name, tag)


def build_table(table: str, rows: Iterable[Mapping[str, Any]]) -> pa.Table:
    """Convert `rows` to the schema of `table`. A missing key is null.

    Raises:
        ValueError: A row has a key that is not a column. Arrow would drop it silently.
    """
    rows = list(rows)
    if unknown := set().union(*rows) - set(SCHEMAS[table].names):
        raise ValueError(f"The table {table} has no columns {sorted(unknown)}")
    return pa.Table.from_pylist(rows, SCHEMAS[table])


def write_rows(store: Store, table: str, key: str, rows: Iterable[Mapping[str, Any]]) -> None:
    write_table(store, table, key, build_table(table, rows))


def write_table(store: Store, table: str, key: str, rows: pa.Table) -> None:
    """Replace the partition `key`, so that writing is idempotent."""
    store.write(get_table_key(table, key), encode_parquet(rows))


def encode_parquet(rows: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink)
    return sink.getvalue().to_pybytes()


def escape_formulas(rows: pa.Table) -> pa.Table:
    """For CSV: prefix a quote to each string that a spreadsheet would run as a formula."""
    formula = r"^(\s*(?:[=@]|[+-].*[^\d.])|[\t\r])"
    columns = [
        pc.replace_substring_regex(column, formula, r"'\1")
        if column.type == pa.string()
        else column
        for column in rows.columns
    ]
    return pa.table(columns, rows.column_names)


def get_table_key(table: str, key: str) -> str:
    """Return the store key of the partition `key`."""
    return f"tables/{table}/{key}.parquet"


def read_rows(store: Store, table: str, key: str) -> list[Row]:
    return convert_to_rows(read_partition(store, table, key))


def read_table(store: Store, table: str, keys: Iterable[str] | None = None) -> pa.Table:
    """Read the partitions `keys`, or all partitions."""
    distinct_keys = list_keys(store, table) if keys is None else dict.fromkeys(keys)
    return concatenate_partitions(table, read_partitions(store, table, distinct_keys))


def read_partitions(store: Store, table: str, keys: Iterable[str]) -> list[pa.Table]:
    """Read the partitions `keys` concurrently, and return them in that order."""
    return map_concurrently(store, lambda key: read_partition(store, table, key), list(keys))


def map_concurrently(store: Store, read: Callable[[str], T], keys: Sequence[str]) -> list[T]:
    """Return `read(key)` for each key. Threads hide S3's latency, and decode without the GIL."""
    thread_count = min(len(keys), 16 if isinstance(store, S3Store) else min(4, pa.cpu_count()))
    if thread_count < 2:
        return list(map(read, keys))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(read, keys))


def concatenate_partitions(table: str, partitions: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables([pa.Table.from_batches([], SCHEMAS[table]), *partitions])


def list_keys(store: Store, table: str) -> list[str]:
    names = store.list_names(f"tables/{table}")
    return [match[1] for name in names if (match := re.fullmatch(r"(\w+)\.parquet", name))]


def read_partition(store: Store, table: str, key: str) -> pa.Table:
    """Read one partition with this release's columns. It is empty if there is no such file.

    Raises:
        IncompatibleVersionError: The file has a newer format version.
        CorruptFileError: The file is not Parquet.
    """
    store_key = get_table_key(table, key)
    return parse_partition(table, store.read(store_key), store.get_url(store_key))


def migrate_rows(rows: pa.Table, url: str) -> pa.Table:
    """Convert `rows` of the file `url` from the format version in their schema's metadata."""
    version = (rows.schema.metadata or {}).get(b"format", b"").decode()
    return TABLE_FORMAT.migrate(rows, version, url)


def parse_partition(table: str, content: bytes | None, url: str) -> pa.Table:
    """Implement `read_partition` for the `content` of the file `url`."""
    if content is None:
        return concatenate_partitions(table, [])
    schema = SCHEMAS[table]
    with TABLE_FORMAT.translate_parse_errors(url, pa.ArrowInvalid, OSError):
        rows = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).read(
            use_threads=len(content) > 2**20
        )
    rows = migrate_rows(rows, url)
    if rows.schema == schema:
        return rows
    columns = [
        rows[field.name]
        if field.name in rows.column_names
        else pa.repeat(pa.scalar(COLUMN_DEFAULTS.get((table, field.name)), field.type), len(rows))
        for field in schema
    ]
    return pa.table(columns, schema)
