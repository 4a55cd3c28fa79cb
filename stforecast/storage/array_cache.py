"""Arrays that are expensive to compute, stored under `output` and shared between runs."""

from collections.abc import Callable

import numpy as np
import safetensors.numpy

from stforecast.storage.formats import StoredFormat
from stforecast.storage.store import Store

Arrays = dict[str, np.ndarray]

_SUFFIX = ".safetensors"
_FORMAT = StoredFormat[Arrays](version=1, remedy="Delete it.")


class ArrayCache:
    """The only part of the output store that a model can access."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get_or_compute(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return the arrays under `key`, computing and storing them first if there are none.

        Args:
            key: A path such as `node_vectors/HASH`, where HASH covers every input of `compute`
                and a version of its algorithm.
            compute: Returns the arrays by name.

        Raises:
            CorruptFileError: The stored file cannot be parsed.
        """
        content = self._store.read(key + _SUFFIX)
        if content is None:
            content = self._write_arrays(key, compute())
        with _FORMAT.translate_parse_errors(self.get_url(key), safetensors.SafetensorError):
            return safetensors.numpy.load(content)

    def store_if_missing(self, key: str, compute: Callable[[], Arrays]) -> None:
        """Like `get_or_compute`, without reading the arrays."""
        if not self._store.exists(key + _SUFFIX):
            self._write_arrays(key, compute())

    def get_url(self, key: str) -> str:
        return self._store.get_url(key + _SUFFIX)

    def _write_arrays(self, key: str, arrays: Arrays) -> bytes:
        content = safetensors.numpy.save(arrays, {"format": str(_FORMAT.version)})
        self._store.write(key + _SUFFIX, content)
        return content
