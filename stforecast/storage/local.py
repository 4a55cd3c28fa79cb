"""Atomic writes to the local file system, and the local cache of snapshots."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from stforecast.errors import OutputError, UserError
from stforecast.settings import compute_hash

Bytes = bytes | memoryview
Content = Bytes | Callable[[BinaryIO], None]  # a callable streams content too large to copy
CACHE_EXPIRY_SECONDS = 3 * 86_400  # since a cached file was last used
MAX_CACHE_SHARE = 0.5  # of the disk space that is free or holds the cache
CACHE_ENTRY_PATTERN = re.compile(r"[0-9a-f]{16}(\.part|\.lock)?|[0-9a-f]{64}\.chunk")


def write_atomically(path: Path, content: Content, temporary_path: Path) -> None:
    """Write `temporary_path`, which must be on the same file system, and rename it to `path`."""
    try:
        with temporary_path.open("w+b") as file:
            content(file) if callable(content) else file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    """Return `$STFORECAST_CACHE` or a per-user temporary directory, creating it if needed."""
    # Windows has no user ids, and gives each user a temporary directory of their own.
    user_id = os.getuid() if hasattr(os, "getuid") else None
    default = Path(tempfile.gettempdir(), f"stforecast-{'cache' if user_id is None else user_id}")
    directory = Path(os.environ.get("STFORECAST_CACHE") or default)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory == default and user_id not in (None, directory.stat().st_uid):
        raise UserError(
            f"{directory} belongs to another user. Set STFORECAST_CACHE to another directory."
        )
    return directory


@contextmanager
def lock_cache_entry(key: str) -> Iterator[tuple[Path, Path]]:
    """Lock the cache entry of `key`, and yield its path and a temporary path for writing it."""
    path = get_cache_directory() / compute_hash(key)
    with FileLock(lock_path := f"{path}.lock"):
        with suppress(FileNotFoundError):
            os.utime(lock_path)
            os.utime(path)
        yield path, path.with_suffix(".part")


@contextmanager
def open_cache_file(key: str, size: int) -> Iterator[BinaryIO]:
    """Lock the cache entry of `key`, and open it for update. A new one has `size` zero bytes."""
    with _translate_cache_errors(), lock_cache_entry(key) as (path, _):
        if is_new := not (path.exists() and path.stat().st_size == size):
            evict_cache_entries(size)
        with path.open("w+b" if is_new else "r+b") as file:
            if is_new:
                file.truncate(size)
            yield file


def read_cached_chunk(checksum: str) -> bytes | None:
    """Return the content, which the caller must verify, or None if it is not cached."""
    with _translate_cache_errors(), suppress(FileNotFoundError):
        os.utime(path := _get_chunk_path(checksum))
        return path.read_bytes()
    return None


def write_cached_chunk(checksum: str, content: Bytes, overwrite: bool) -> None:
    """Write without a lock, a rename or fsync, because every reader verifies `checksum`."""
    with _translate_cache_errors():
        if overwrite or not _get_chunk_path(checksum).exists():
            _get_chunk_path(checksum).write_bytes(content)
        else:
            _get_chunk_path(checksum).touch()


def evict_cache_entries(new_bytes: int = 0) -> None:
    """Delete expired entries, and others until the cache with `new_bytes` is within its share.

    Chunks are deleted last, since they take a download to restore. Open files stay valid.
    """
    with _translate_cache_errors():
        directory, entries = get_cache_directory(), []
        for path in directory.iterdir():
            with suppress(FileNotFoundError):
                if CACHE_ENTRY_PATTERN.fullmatch(path.name):
                    stat = path.stat()
                    entries.append((path.suffix == ".chunk", stat.st_mtime, stat.st_size, path))
        cache_bytes = sum(size for _, _, size, _ in entries)
        max_bytes = MAX_CACHE_SHARE * (cache_bytes + shutil.disk_usage(directory).free) - new_bytes
        for _, use_time, size, path in sorted(entries):
            # A recent temporary file or lock file may be in use.
            is_excess = cache_bytes > max_bytes and path.suffix not in (".part", ".lock")
            if is_excess or time.time() - use_time > CACHE_EXPIRY_SECONDS:
                with suppress(FileNotFoundError, PermissionError):  # Windows locks a mapped file
                    path.unlink()
                    cache_bytes -= size


def _get_chunk_path(checksum: str) -> Path:
    return get_cache_directory() / f"{checksum}.chunk"


@contextmanager
def _translate_cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write to the snapshot cache ({error}). Free some space in $STFORECAST_CACHE "
            f"or, by default, {tempfile.gettempdir()}, or set STFORECAST_CACHE to another path."
        ) from error
