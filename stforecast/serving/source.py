"""The configured readings, kept parsed in memory for as long as a forecast needs them."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from stforecast.data.input_keys import COUNTRY_PATTERN
from stforecast.data.timeline import DAY
from stforecast.errors import EmptyFileError, InputFileError, StorageError, UserError
from stforecast.ingest import IngestedData, complete_assembly, read_data
from stforecast.ingest.assembly.axis import Span
from stforecast.ingest.assembly.timestamp_index import TimestampIndex
from stforecast.ingest.datasets import resolve_dataset_files
from stforecast.ingest.frames import FRAME_SCHEME
from stforecast.ingest.readings import THREAD_COUNT, format_file_label, list_files
from stforecast.ingest.readings.parsed import ParsedFile, parse_files
from stforecast.ingest.row_arrays import iter_slices
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.skipping import retry_without_invalid_files
from stforecast.serving.source_file import SourceFile, copy_rows, parse_source_file, wrap_readings
from stforecast.serving.splicing import IncrementalAssembler
from stforecast.storage import Store, get_file_version

SETTLE_SECONDS = 0.02  # a file that changes within this time is still being written
MAX_DEFERRALS = 5  # polls, after which a file that keeps changing is read anyway
MAX_SKIPPED_FILES = 3  # at once, for errors that appear only when the files are combined
UNVERSIONED_SECONDS = 60  # between downloads of an HTTP URL
FULL_CHECK_SECONDS = 600  # between checks of the files that have only old rows
RETENTION_MARGIN = 2 * DAY  # before the span of a forecast; it also covers any UTC offset


class ReadingsSource:
    """Follows the files of a config's `data` section. It is not thread-safe.

    Attributes:
        revision: Increases whenever `poll` finds a change.
        file_errors: By file. An invalid file is used as it last was valid, or else skipped.
    """

    def __init__(self, settings: DataSettings, store: Store) -> None:
        self._settings, self._store = settings, store
        self.revision = 0
        self._accepted_files = set[str]()  # those of the last successful assembly
        self._reset()

    def _reset(self) -> None:
        self._assembler = IncrementalAssembler()
        self._files: dict[str, SourceFile] = {}
        self._versions: dict[str, str] = {}
        self.file_errors: dict[str, str] = {}
        self._cutoff = self._full_check_time = -math.inf
        self._deferral_count = 0

    def poll(self) -> None:
        """Parse the files that have changed. Raise UserError if the source is inaccessible."""
        settings = resolve_dataset_files(self._settings)
        files = list_files(settings.readings or (), "data.readings")
        inputs = [*files, *_list_auxiliary_files(settings)]
        versions = self._read_versions(inputs)
        changed = [file for file in inputs if versions[file] != self._versions.get(file)]
        if versions == self._versions or self._defer_if_changing(changed, versions):
            return
        settings = settings.model_copy(update={"readings": tuple(files)})
        if not self._files and files[1:]:
            self._read_parse_cache(files, versions)
        for file in set(changed).intersection(files):
            previous = self._files.get(file)
            try:
                if not previous or previous.version != versions[file]:
                    self._files[file] = parse_source_file(file, versions[file], settings, previous)
                self.file_errors.pop(file, None)
            except StorageError:
                raise
            except UserError as error:
                if previous or not (files[1:] and isinstance(error, EmptyFileError)):
                    self.file_errors[file] = str(error)
        self._files = {file: self._files[file] for file in files if file in self._files}
        self.file_errors = {f: error for f, error in self.file_errors.items() if f in versions}
        self._versions, self.revision = versions, self.revision + 1

    def read_span(self, span: Span, settings: DataSettings) -> IngestedData:
        """Return what `read_data` would for `span` and the assembly settings `settings`."""
        if not self._settings.readings:
            return read_data(self._settings, self._store, span, settings)
        if self._cutoff > -math.inf:
            with suppress(UserError):
                data = self._combine_parts(self._files, span, settings)
                if _get_span_start(data, span) >= self._cutoff + DAY.total_seconds():
                    return data
            self._reset()  # the discarded rows may be needed
            self.poll()
        return self._combine_valid_parts(span, settings)

    def discard_old_rows(self, data: IngestedData, span: Span, settings: DataSettings) -> None:
        """Release the rows that precede `data`, a result of `read_span`, once for each day."""
        cutoff = _get_span_start(data, span) - RETENTION_MARGIN.total_seconds()
        if not self._files or cutoff < self._cutoff + DAY.total_seconds():
            return
        instants = iter(TimestampIndex(self._list_parts(self._files), settings).split_by_file())
        for file, source_file in self._files.items():
            parts = [
                _trim_part(part, next(instants).latest >= cutoff) for part in source_file.parts
            ]
            kept = [part for part in parts if part]
            self._files[file] = SourceFile(
                source_file.version, kept, source_file.prefix if kept else None
            )
        self._cutoff = cutoff

    def _combine_parts(
        self, files: dict[str, SourceFile], span: Span, settings: DataSettings
    ) -> IngestedData:
        settings = resolve_dataset_files(settings)
        result = self._assembler.assemble_panel(self._list_parts(files), settings, span)
        self._accepted_files = set(files)
        return complete_assembly(result, settings, span)

    def _combine_valid_parts(self, span: Span, settings: DataSettings) -> IngestedData:
        """Skip a few new files that fail in assembly, as with an invalid time, or else none."""
        files, errors = dict(self._files), dict[str, str]()
        new_files = {format_file_label(x): x for x in files if x not in self._accepted_files}
        max_count = min(MAX_SKIPPED_FILES, len(files) // 2)

        def skip_file(error: InputFileError) -> bool:
            file = new_files.pop(error.label, None)
            if not file or len(errors) >= max_count:
                return False
            errors[file] = str(error)
            del files[file]
            return True

        data = retry_without_invalid_files(
            lambda: self._combine_parts(files, span, settings), skip_file
        )
        self._files = files
        self.file_errors |= errors
        return data

    def _list_parts(self, files: dict[str, SourceFile]) -> list[ParsedFile]:
        if parts := [part for file in files.values() for part in file.parts]:
            return parts
        raise UserError(next(iter(self.file_errors.values()), "data.readings has no rows yet."))

    def _read_versions(self, files: list[str]) -> dict[str, str]:
        old_files = {file for file, source_file in self._files.items() if not source_file.parts}
        if time.monotonic() > self._full_check_time + FULL_CHECK_SECONDS:
            old_files, self._full_check_time = set(), time.monotonic()
        versions = {file: self._versions[file] for file in files if file in old_files}
        others = [file for file in files if file not in old_files]
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            map_files = pool.map if any("://" in file for file in others) else map
            return versions | dict(zip(others, map_files(_read_version, others), strict=True))

    def _defer_if_changing(self, files: list[str], versions: dict[str, str]) -> bool:
        """Return whether to wait for the next poll. An object on S3 is replaced atomically."""
        local_files = [file for file in files if "://" not in file]
        if self._versions and local_files and self._deferral_count < MAX_DEFERRALS:
            time.sleep(SETTLE_SECONDS)
            if any(_read_version(file) != versions[file] for file in local_files):
                self._deferral_count += 1
                return True
        self._deferral_count = 0
        return False

    def _read_parse_cache(self, files: list[str], versions: dict[str, str]) -> None:
        """Load the files through the parse cache of the nightly job, if it is accessible."""
        with suppress(UserError):  # `poll` then parses each file, and reports its error
            parts = {part.name: part for part in parse_files(self._settings, self._store, {})}
            for file in files:
                if part := parts.get(format_file_label(file)):
                    self._files[file] = SourceFile(versions[file], [part])


def _read_version(file: str) -> str:
    is_frame = file.startswith(FRAME_SCHEME)
    return file if is_frame else get_file_version(file) or str(time.time() // UNVERSIONED_SECONDS)


def _list_auxiliary_files(settings: DataSettings) -> list[str]:
    files = list_files(settings.covariates or (), "data.covariates")
    files += list_files(settings.weather or (), "data.weather")
    holidays = settings.holidays
    return files + ([holidays] if holidays and not COUNTRY_PATTERN.fullmatch(holidays) else [])


def _get_span_start(data: IngestedData, span: Span) -> float:
    """Return it in seconds since 1970, even if `data` is shorter than `span`."""
    (end,) = data.panel.timeline.get_seconds(np.array([len(data.panel) - 1]))
    return end - span.length.total_seconds()


def _trim_part(part: ParsedFile, is_recent: np.ndarray) -> ParsedFile | None:
    """Drop the rows before the first one whose timestamp `is_recent`."""
    if is_recent.all() or not is_recent.any():
        return part if is_recent.any() else None
    readings = part.load()
    for first_row, (indices,) in iter_slices(readings.timestamp_indices):
        if (mask := is_recent[indices]).any():
            start = first_row + int(mask.argmax())
            start -= start % readings.rows_per_file_row
            if start > len(readings.values) // 4:  # otherwise a copy saves too little
                return wrap_readings(copy_rows(readings, slice(start, None)))
            break
    return part
