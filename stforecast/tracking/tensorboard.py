"""TensorBoard event files: one directory and one file for each run."""

import io
import re
import tempfile
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from stforecast.errors import UserError
from stforecast.tracking.base import RunState

EVENT_FILE_NAME = "events.out.tfevents.stforecast"
MAX_NAME_LENGTH = 50  # characters, so that a file name stays within 255 bytes of UTF-8


class TensorBoardTracker:
    """Appends to `directory/NAME/LABEL-RUN/`.

    Raises:
        UserError: `directory` is not writable.
    """

    key = "tracking.tensorboard"

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._points: dict[Path, set[tuple[int, str]]] = {}  # the steps and tags in each file
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            raise UserError(
                f"{self.key}: cannot write to {directory} ({error.strerror}). Choose another "
                "directory."
            ) from error

    def update_run(self, state: RunState) -> None:
        path, last_epoch = self._find_event_file(state), max(state.epochs, default=0)
        stored = self._points.pop(path, None) or _recover_points(path)
        events = [
            Event(
                wall_time=time.time(),
                step=step,
                summary={"value": [{"tag": tag, "simple_value": value}]},
            )
            for step, values in [*state.epochs.items(), (last_epoch, state.scores)]
            for tag, value in values.items()
            if (step, tag) not in stored
        ]
        if events:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(_encode_records([event.SerializeToString() for event in events]))
        self._points[path] = stored | _list_points(events)

    def describe_error(self, error: Exception) -> str:
        return str(error)

    def _find_event_file(self, state: RunState) -> Path:
        """Keep the directory of an earlier job, in which the run may have had another label."""
        parent = self._directory / _format_file_name(state.name)
        default = parent / f"{_format_file_name(state.label)}-{state.run_id}"
        return next(parent.glob(f"*-{state.run_id}"), default) / EVENT_FILE_NAME


def _format_file_name(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", text)[:MAX_NAME_LENGTH].strip("._") or "_"


def _encode_records(records: list[bytes]) -> bytes:
    writer = RecordWriter(buffer := io.BytesIO())
    for record in records:
        writer.write(record)
    return buffer.getvalue()


def _list_points(events: list[Event]) -> set[tuple[int, str]]:
    return {(event.step, value.tag) for event in events for value in event.summary.value}


def _recover_points(path: Path) -> set[tuple[int, str]]:
    """Return a file's points, and remove a partial record, which would hide all later ones."""
    if not path.exists():
        return set()
    records = list(RawEventFileLoader(str(path)).Load())
    with path.open("r+b") as file:
        file.truncate(len(_encode_records(records)))
    return _list_points([Event.FromString(record) for record in records])
