"""The base of every settings class, and the value types that they share."""

import hashlib
import json
import re
from collections.abc import Mapping, Set
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer
from pydantic_core import to_jsonable_python

_UNIT_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "min": 60, "s": 1}


class Settings(BaseModel):
    """Immutable settings. An unknown key is an error, so a typo never selects a default."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def dump_non_defaults(self) -> dict[str, Any]:
        """Return the JSON values that differ from their defaults, for ids that survive new keys."""

        def encode_value(value: Any) -> Any:  # a set's order differs between processes
            return sorted(value) if isinstance(value, Set) else to_jsonable_python(value)

        return json.loads(json.dumps(self.model_dump(exclude_defaults=True), default=encode_value))


def parse_duration(text: object) -> timedelta:
    if isinstance(text, timedelta):
        if text.microseconds:
            raise ValueError(f"{text} is not a whole number of seconds")
        return text
    match = re.fullmatch(rf"(\d{{1,6}}) ?({'|'.join(_UNIT_SECONDS)})", str(text).strip().lower())
    if not match or not int(match[1]):
        raise ValueError(f"{text!r} is not a duration; write one like 30s, 5min, 36h, 28d or 4w")
    return timedelta(seconds=int(match[1]) * _UNIT_SECONDS[match[2]])


def format_duration(duration: timedelta) -> str:
    seconds = int(duration.total_seconds())
    return next(f"{seconds // n}{unit}" for unit, n in _UNIT_SECONDS.items() if seconds % n == 0)


def strip_credentials(text: str) -> str:
    """Remove the password, the query (which may be a signature) and the checksum of each URL."""
    text = re.sub(r"(https?://)(?:[^/\s@]*@)?([^\s?#]*)(?:[?#][^\s'\"]*)?", r"\1\2", text)
    text = re.sub(r"(?<=://)[^/\s:]*:[^/\s]*@", "", text)  # of any scheme, such as a database's
    return re.sub(r"(s3://.*?)#sha256=\w*", r"\1", text)


def split_checksum(location: str) -> tuple[str, str | None]:
    """Split a URL from the HEX of its `#sha256=HEX` fragment. A local path has no fragment."""
    url, separator, checksum = location.partition("#sha256=")
    return (url, checksum) if separator and "://" in url else (location, None)


def _validate_fragment(location: str) -> str:
    """A misspelt checksum must not turn into an unverified download."""
    has_fragment = re.match(r"(?i)https?://.*#.*(=|sha|[0-9a-f]{32})|s3://.*#sha256", location)
    if has_fragment and not re.fullmatch(r"[0-9a-fA-F]{64}", split_checksum(location)[1] or ""):
        raise ValueError("write a checksum as #sha256= and 64 hexadecimal digits, ending the URL")
    return location


def _serialise_location(location: str) -> str:
    url, checksum = split_checksum(location)
    return strip_credentials(url) + (f"#sha256={checksum}" if checksum else "")


Duration = Annotated[timedelta, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
# A path or a URL. A stored config keeps its checksum, and drops its credentials.
Location = Annotated[str, AfterValidator(_validate_fragment), PlainSerializer(_serialise_location)]


def compute_hash(*parts: Any) -> str:
    """Hash settings, JSON values and contiguous buffers to 16 hexadecimal digits.

    Stored paths and ids contain the result, so it must never change.
    """
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, BaseModel):
            part = part.model_dump(mode="json")
        if not isinstance(part, bytes | memoryview):
            part = json.dumps(part, sort_keys=True).encode()
        state.update(hashlib.sha256(part).digest())
    return state.hexdigest()[:16]


def hash_source_files(directory: Path) -> str:
    """Hash the text of all Python files under `directory`."""
    paths = sorted(directory.rglob("*.py"), key=Path.as_posix)
    return compute_hash([path.read_text("utf-8") for path in paths])


def flatten_keys(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Convert {"a": {"b": 1}} to {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping) and value
        flat |= flatten_keys(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def apply_overrides(tree: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `tree` in which each dotted key of `changes` has its new value."""
    result = dict(tree)
    for dotted, value in changes.items():
        key, _, rest = dotted.partition(".")
        section = result.get(key)
        if rest:
            value = apply_overrides(section if isinstance(section, Mapping) else {}, {rest: value})
        result[key] = value
    return result
