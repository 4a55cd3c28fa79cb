"""Skipping of a night's invalid files, provided that few readings are lost."""

import logging

import numpy as np

from stforecast.errors import EmptyFileError, InputFileError, UserError
from stforecast.ingest import IngestedData, combine_files, read_data
from stforecast.ingest.assembly.axis import Span
from stforecast.ingest.assembly.timestamp_index import TimestampIndex
from stforecast.ingest.frames import Frame
from stforecast.ingest.readings import format_file_label, list_files
from stforecast.ingest.readings.base import Readings
from stforecast.ingest.readings.parsed import ParsedFile, parse_files
from stforecast.ingest.row_arrays import count_rows
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.skipping import retry_without_invalid_files
from stforecast.storage import Store, get_suffix, read_file

logger = logging.getLogger(__name__)

MAX_SKIPPED_FILE_SHARE = 0.1  # for errors that appear only when the files are combined
MAX_SKIPPED_READING_SHARE = 0.1  # of the readings in the span


def read_valid_files(
    settings: DataSettings, store: Store, span: Span
) -> tuple[IngestedData, dict[str, UserError]]:
    """Return the data of the valid files, and the error of each skipped file by its label.

    Raises:
        UserError: Two rows conflict, or the skipped files hold too many of the readings.
    """
    errors: dict[str, UserError] = {}
    if any(
        isinstance(file, Frame) for file in settings.readings or ()
    ):  # its caller can correct it
        return read_data(settings, store, span), errors
    files = parse_files(settings, store, errors)
    data = _combine_valid_files(files, settings, span, errors)
    if errors:
        start = data.panel.timeline.get_timestamps(np.array([len(data.panel)]))[0] - span.length
        _validate_skipped_share(files, settings, start.timestamp(), errors)
    return data, errors


def _combine_valid_files(
    files: list[ParsedFile], settings: DataSettings, span: Span, errors: dict[str, UserError]
) -> IngestedData:
    """Combine `files`, skipping a few invalid ones, such as one with an outlying timestamp."""
    min_file_count = max(1, len(files) - max(3, MAX_SKIPPED_FILE_SHARE * len(files)))

    def skip_file(error: InputFileError) -> bool:
        nonlocal files
        invalid_file = next((file for file in files if file.name == error.label), None)
        if not invalid_file or len(files) <= min_file_count:
            return False
        logger.warning(f"Skipped a file. {error}")
        errors[error.label] = error
        files = [file for file in files if file is not invalid_file]
        return True

    return retry_without_invalid_files(lambda: combine_files(files, settings, span), skip_file)


def _validate_skipped_share(
    files: list[ParsedFile], settings: DataSettings, start: float, errors: dict[str, UserError]
) -> None:
    """Count the readings since the Unix time `start`, or estimate them from a file's size."""
    valid_files = [file for file in files if file.name not in errors]
    counts = _count_readings(valid_files, settings, start)
    for file in files:
        if file.name in errors:
            try:
                counts |= _count_readings([file], settings, start)
            except UserError:  # its timestamps cannot be parsed
                counts[file.name] = _count_values(file.load().values)
    paths = {
        format_file_label(path): path
        for path in list_files(settings.readings or (), "data.readings")
    }
    densities: dict[str, float] = {}  # readings per byte, by the label of a valid file
    for label, error in errors.items():
        if label in counts or isinstance(error, EmptyFileError):
            continue
        suffix = get_suffix(paths[label])
        sample = max(
            valid_files, key=lambda file: (get_suffix(file.name) == suffix, counts[file.name])
        )
        if sample.name not in densities:
            byte_count = len(read_file(paths[sample.name]))
            densities[sample.name] = _count_values(sample.load().values) / byte_count
        counts[label] = round(densities[sample.name] * len(read_file(paths[label])))
    skipped_counts = {label: counts.get(label, 0) for label in sorted(errors)}
    share = sum(skipped_counts.values()) / max(1, sum(counts.values()))
    if share > MAX_SKIPPED_READING_SHARE:
        raise UserError(
            f"{len(errors)} file(s) cannot be used, and hold about {share:.0%} of the readings; "
            f"a night skips at most {MAX_SKIPPED_READING_SHARE:.0%}. Correct or remove them. "
            f"{errors[max(skipped_counts, key=skipped_counts.__getitem__)]}"
        )


def _count_readings(
    files: list[ParsedFile], settings: DataSettings, start: float
) -> dict[str, int]:
    counts = dict.fromkeys((file.name for file in files), 0)
    file_instants = TimestampIndex(files, settings).split_by_file()
    for file, instants in zip(files, file_instants, strict=True):
        if (in_span := instants.earliest >= start).any():
            counts[file.name] = _count_values_at(file.load(), in_span)
    return counts


def _count_values_at(readings: Readings, is_counted: np.ndarray) -> int:
    """Count the values whose timestamps are true in `is_counted`."""
    arrays = readings.values, readings.timestamp_indices
    return count_rows(lambda values, indices: ~np.isnan(values[is_counted[indices]]), *arrays)


def _count_values(values: np.ndarray) -> int:
    return count_rows(lambda part: ~np.isnan(part), values)
