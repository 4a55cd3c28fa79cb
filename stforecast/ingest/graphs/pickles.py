"""DCRNN's `adj_mx.pkl`: [ids, index by id, matrix], or the matrix alone.

A pickle can call any function. Here numpy's constructors are replaced by a class that only records
its arguments, and all other functions are rejected, so no code from the file runs.
"""

import io
import pickle
import re
from typing import Any

import numpy as np

from stforecast.errors import InputFileError
from stforecast.ingest.names import normalise_location_id
from stforecast.storage import read_file

NUMPY_CONSTRUCTORS = {"_reconstruct", "_frombuffer", "ndarray", "dtype"}


class _CallRecord:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        is_numpy = module.partition(".")[0] == "numpy" and name in NUMPY_CONSTRUCTORS
        if not (is_numpy or (module, name) == ("_codecs", "encode")):
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return _CallRecord


def read_pickle(file: str, name: str) -> tuple[np.ndarray, list[str] | None]:
    content = io.BytesIO(read_file(file))
    try:
        loaded = _RestrictedUnpickler(content, encoding="latin1").load()
        if isinstance(loaded, _CallRecord):
            return _decode_matrix(loaded), None
        ids, _, matrix = loaded
        if not all(isinstance(id_, str | int) for id_ in ids):
            raise TypeError("its ids are neither strings nor integers")
        return _decode_matrix(matrix), [normalise_location_id(str(id_)) for id_ in ids]
    except Exception as error:  # a corrupt pickle may raise anything
        raise InputFileError(
            name,
            f"{name} is not a pickle of ids and a matrix, as DCRNN's is ({error}). "
            "Save the matrix as CSV.",
        ) from error


def _decode_matrix(array: _CallRecord) -> np.ndarray:
    if hasattr(array, "state"):
        _, shape, dtype, is_fortran_order, data = array.state
        order = "F" if is_fortran_order else "C"
    else:  # protocol 5
        data, dtype, shape, order = array.arguments
    if not re.fullmatch(r"[biuf]\d", dtype.arguments[0]):
        raise TypeError("its matrix is not numeric")
    data = data.arguments[0] if isinstance(data, _CallRecord) else data
    data = data.encode("latin1") if isinstance(data, str) else data
    numbers = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
    return numbers.reshape(shape, order="F" if order == "F" else "C")
