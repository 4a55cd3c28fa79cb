"""Calibrations as tensors, and the files of those that nights make for a stored model."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from stforecast.data.groups import Group
from stforecast.evaluation.calibrated_model import CalibratedModel, GroupCalibration
from stforecast.evaluation.calibration import Calibration
from stforecast.settings import compute_hash
from stforecast.storage import Store
from stforecast.storage.formats import JsonFormat, StoredMetadata

METADATA_KEY = "metadata"


class CalibrationMetadata(StoredMetadata, frozen=True):
    stop_step: int  # of the errors, on the time axis of the bundle
    groups: tuple[Group, ...]


CALIBRATION_FORMAT = JsonFormat(
    version=1, remedy="Run `stforecast promote --run ID`.", metadata_type=CalibrationMetadata
)


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies, since safetensors rejects tensors that share memory."""
    return {f"{prefix}/{key}": x.cpu().contiguous().clone() for key, x in tensors.items()}


def select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in tensors.items() if key.startswith(start)}


def dump_calibration(calibrated: CalibratedModel) -> dict[str, Tensor]:
    """Return the factors of the locations and the groups. Fixed offsets are not included."""
    parts = {"locations": calibrated.calibration}
    if calibrated.groups:
        parts["groups"] = calibrated.groups.calibration
    return {
        key: tensor
        for prefix, part in parts.items()
        if isinstance(part, Calibration)
        for key, tensor in add_prefix(prefix, part._asdict()).items()
    }


def load_calibration(
    base: CalibratedModel, tensors: Mapping[str, Tensor], groups: tuple[Group, ...]
) -> CalibratedModel:
    """Return `base` with the result of `dump_calibration`. Raise TypeError if it is incomplete."""
    if factors := select_prefix("locations", tensors):
        base = base._replace(calibration=Calibration(**factors))
    factors = select_prefix("groups", tensors)
    return base._replace(
        groups=GroupCalibration(groups, Calibration(**factors)) if factors else None
    )


def write_calibration(store: Store, calibrated: CalibratedModel, stop_step: int) -> str:
    """Store the calibration under the hash of its content, and return that id."""
    metadata = CalibrationMetadata(stop_step=stop_step, groups=calibrated.get_groups())
    encoded = torch.frombuffer(
        bytearray(CALIBRATION_FORMAT.serialise_metadata(metadata)), dtype=torch.uint8
    )
    content = safetensors.torch.save(dump_calibration(calibrated) | {METADATA_KEY: encoded})
    store.write(_get_key(calibration_id := compute_hash(content)), content)
    return calibration_id


def read_calibration(
    store: Store, calibration_id: str, base: CalibratedModel
) -> tuple[int, CalibratedModel]:
    """Return the stop step, and `base` with that calibration.

    Raises:
        CorruptFileError: The file is missing or cannot be parsed.
    """
    url = store.get_url(key := _get_key(calibration_id))
    errors = safetensors.SafetensorError, KeyError, TypeError
    with CALIBRATION_FORMAT.translate_parse_errors(url, *errors):
        tensors = safetensors.torch.load(store.read(key) or b"")
        metadata = CALIBRATION_FORMAT.parse_metadata(tensors[METADATA_KEY].numpy().tobytes(), url)
        return metadata.stop_step, load_calibration(base, tensors, metadata.groups)


def _get_key(calibration_id: str) -> str:
    return f"calibrations/{calibration_id}.safetensors"
