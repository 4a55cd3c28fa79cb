"""A checkpoint's two files, from a directory or the Hugging Face hub, and their hash."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stforecast.errors import CorruptFileError, StorageError, UserError
from stforecast.extras import require_extra
from stforecast.storage import translate_storage_errors
from stforecast.storage.array_cache import ArrayCache, Arrays

CONFIG_FILE, WEIGHTS_FILE = FILE_NAMES = ("config.json", "model.safetensors")
REMEDY = "Restore it, or delete it and the model's directory, and train again."
HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint(NamedTuple):
    """The location of FILE_NAMES on this machine, and the hash of their content."""

    directory: Path
    hash: str

    def read_files(self) -> Arrays:
        """Return each file's bytes, or raise UserError if they no longer have this hash."""
        files = _read_files(self.directory)
        if _hash_files(files) != self.hash:
            raise UserError(
                f"model.checkpoint: {self.directory} changed during the job. Repeat it."
            )
        return files


def find_checkpoint(name: str, revision: str | None) -> Checkpoint:
    """Return the checkpoint in the directory `name` or, if there is none, on the hub.

    Raises:
        StorageError: It cannot be downloaded or read.
        UserError: It lacks one of FILE_NAMES.
    """
    directory = Path(name).expanduser().absolute()
    if not directory.is_dir():
        if not HUB_NAME_PATTERN.fullmatch(name):
            raise UserError(
                f"model.checkpoint: {name} is neither a directory nor the name of a model on the "
                "Hugging Face hub, such as amazon/chronos-2."
            )
        directory = _download_files(name, revision)
    elif revision:
        raise UserError(f"model.revision: the directory {name} has no revisions. Remove the key.")
    if missing := [file for file in FILE_NAMES if not (directory / file).is_file()]:
        raise UserError(
            f"model.checkpoint: {name} has no {missing[0]}. Save the model with `save_pretrained` "
            "as one safetensors file. Pickled weights and adapters are not loaded."
        )
    stats = [(directory / file).stat() for file in FILE_NAMES]
    versions = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)
    return Checkpoint(directory, _hash_directory(directory, versions))


def store_files(checkpoint: Checkpoint, cache: ArrayCache) -> None:
    """Copy the files to the output, where all runs of this checkpoint share them."""
    cache.store_if_missing(_get_cache_key(checkpoint.hash), checkpoint.read_files)


def read_stored_files(checkpoint_hash: str, cache: ArrayCache) -> Arrays:
    """Return the files that `store_files` stored, or raise CorruptFileError."""
    key = _get_cache_key(checkpoint_hash)
    url = cache.get_url(key)

    def raise_missing() -> Arrays:
        raise CorruptFileError(
            url, f"{url}, which has the pretrained weights, is missing. {REMEDY}"
        )

    files = cache.get_or_compute(key, raise_missing)
    if files.keys() != {*FILE_NAMES} or _hash_files(files) != checkpoint_hash:
        raise CorruptFileError(url, f"{url} does not match its hash. {REMEDY}")
    return files


def _get_cache_key(checkpoint_hash: str) -> str:
    return f"pretrained/{checkpoint_hash}"


@cache  # so that the runs of a job agree, and ask the hub once
def _download_files(name: str, revision: str | None) -> Path:
    with require_extra("chronos", "model.kind: chronos"):
        from huggingface_hub import snapshot_download
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(FILE_NAMES)))
    except Exception as error:  # those of the hub's HTTP client have no common base
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StorageError(
            f"model.checkpoint: there is no directory {name}, and the Hugging Face hub did not "
            f"provide it ({cause}). Check the name and model.revision, or give a directory with "
            f"{' and '.join(FILE_NAMES)}."
        ) from error


@cache
def _hash_directory(directory: Path, file_versions: tuple) -> str:
    return _hash_files(_read_files(directory))


def _read_files(directory: Path) -> Arrays:
    with translate_storage_errors(f"model.checkpoint: cannot read {directory}"):
        return {file: np.fromfile(directory / file, np.uint8) for file in FILE_NAMES}


def _hash_files(files: Arrays) -> str:
    digests = (hashlib.sha256(files[file].data).digest() for file in FILE_NAMES)
    return hashlib.sha256(b"".join(digests)).hexdigest()
