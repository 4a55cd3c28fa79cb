"""A hash of the package's source, for the `code` column and to compare a cluster's nodes."""

from functools import cache
from pathlib import Path

from stforecast.settings import hash_source_files


@cache
def compute_source_hash() -> str:
    return hash_source_files(Path(__file__).parents[1])
