"""The directory that holds the data sets' files, and downloads into it."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from stforecast.datasets.catalogue import SourceFile
from stforecast.errors import InvalidSourceError, StorageError, UserError
from stforecast.settings import strip_credentials
from stforecast.storage import get_file_version, open_file, translate_storage_errors
from stforecast.storage.local import write_atomically

logger = logging.getLogger(__name__)

DIRECTORY_VARIABLE = "STFORECAST_DATASETS"
MIRROR_VARIABLE = "STFORECAST_DATASET_MIRROR"


def get_dataset_directory() -> Path:
    """Return `$STFORECAST_DATASETS`, or else a directory in the user's cache."""
    user_cache = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache")
    directory = os.getenv(DIRECTORY_VARIABLE) or str(user_cache / "stforecast" / "datasets")
    if "://" in directory:
        raise UserError(
            f"{DIRECTORY_VARIABLE} must be a local directory. For a URL, set {MIRROR_VARIABLE}."
        )
    return Path(directory).expanduser().absolute()


def fetch_source_files(sources: Mapping[str, SourceFile]) -> None:
    """Verify the files of `sources` that the cache has, and download the others.

    Args:
        sources: By their path relative to the cache.

    Raises:
        StorageError: A file cannot be downloaded, or does not match its checksum.
    """
    directory, mirror = get_dataset_directory(), os.getenv(MIRROR_VARIABLE, "").rstrip("/")
    missing = {key: source for key, source in sources.items() if not (directory / key).is_file()}
    for key in sources.keys() - missing.keys():
        _verify_cached_file(directory / key, sources[key])
    if not mirror and (unlinked := {k: source for k, source in missing.items() if not source.url}):
        instructions = _format_instructions(unlinked)
        raise InvalidSourceError(f"The data set has files without a direct link. {instructions}")
    for key, source in list(missing.items()):
        url = f"{mirror}/{key}" if mirror else str(source.url)
        try:
            create_cached_file(directory / key, partial(_download_file, url, source))
        except StorageError as error:
            raise type(error)(f"{error}\n{_format_instructions(missing)}") from error
        del missing[key]


def create_cached_file(path: Path, write_content: Callable[[BinaryIO], None]) -> None:
    """Write `path` atomically, unless it exists or a concurrent process creates it."""
    if path.is_file():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.is_file():
                write_atomically(path, write_content, path.with_name(f".{path.name}.part"))
    except OSError as error:
        raise StorageError(
            f"Cannot write {path} ({error.strerror or error}). "
            f"Set {DIRECTORY_VARIABLE} to a writable directory with free space."
        ) from error


def _download_file(url: str, source: SourceFile, file: BinaryIO) -> None:
    logger.info(f"Downloading {strip_credentials(url)}")
    with open_file(url) as download:
        download.download(file)
    file.seek(0)
    if source.checksum and (checksum := _compute_checksum(file, source)) != source.checksum:
        raise InvalidSourceError(
            f"{strip_credentials(url)} has the checksum {checksum}, "
            f"but {source.checksum} is expected. The download is discarded."
        )


def _verify_cached_file(path: Path, source: SourceFile) -> None:
    if source.checksum:
        _verify_file_version(path, source, get_file_version(str(path)))


@cache
def _verify_file_version(path: Path, source: SourceFile, version: str | None) -> None:
    """Hash `path` once for each `version`. A mismatch is kept, since it may be the user's file."""
    with translate_storage_errors(f"Cannot read {path}"), path.open("rb") as file:
        checksum = _compute_checksum(file, source)
    if checksum != source.checksum:
        raise InvalidSourceError(
            f"{path} has the checksum {checksum}, but the published file has {source.checksum}. "
            "Delete it and run the command again. To use a different file, name it in the "
            "config, as in data.readings=PATH."
        )


def _compute_checksum(file: BinaryIO, source: SourceFile) -> str:
    algorithm = str(source.checksum).partition(":")[0]
    return f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"  # type: ignore[call-overload]


def _format_instructions(missing: Mapping[str, SourceFile]) -> str:
    lines = [
        f"  {get_dataset_directory() / key}\n    from {source.url or source.page}"
        for key, source in missing.items()
    ]
    return "\n".join(
        [
            "Download these files yourself, and save them under these paths:",
            *lines,
            f"Then run the command again. {DIRECTORY_VARIABLE} selects another directory.",
        ]
    )
