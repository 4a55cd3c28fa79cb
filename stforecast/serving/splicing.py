"""Assembly that reuses the previous panel, if only its last days have changed."""

import math
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import numpy as np

from stforecast.data.panel import Panel, allocate_file_backed, fill_gaps
from stforecast.data.statistics import find_first_steps
from stforecast.errors import UserError
from stforecast.ingest.assembly import AssemblyResult, assemble_panel
from stforecast.ingest.assembly.axis import Span
from stforecast.ingest.names import build_index
from stforecast.ingest.readings.parsed import ParsedFile
from stforecast.ingest.settings import DataSettings

REPLACED_DURATION = timedelta(hours=27)  # a day's file may be rewritten, even on a day of 25 hours
APPENDED_DURATION = timedelta(hours=1)  # of new rows, in most updates
OVERLAP_DURATION = timedelta(hours=6)  # before that, in which the two panels must agree


class IncrementalAssembler:
    """Gives the panel and the axis of `assemble_panel`. Its summaries may cover only the end."""

    def __init__(self) -> None:
        self._key: object = None
        self._parts: list[ParsedFile] = []
        self._result: AssemblyResult | None = None

    def assemble_panel(
        self, parts: list[ParsedFile], settings: DataSettings, span: Span
    ) -> AssemblyResult:
        result = None
        if self._result and self._key == (settings, span) and not settings.aggregate:
            for duration in self._list_tail_durations(self._result, parts):
                with suppress(UserError):  # the whole span decides what is an error
                    if result := self._splice_tail(self._result, parts, settings, span, duration):
                        break
        result = result or assemble_panel(parts, settings, span)
        self._key, self._parts, self._result = (settings, span), parts, result
        return result

    def _list_tail_durations(
        self, previous: AssemblyResult, parts: list[ParsedFile]
    ) -> list[timedelta]:
        """Return the durations to try. The first covers the rows of the parts that are gone."""
        ids, end = set(map(id, parts)), previous.axis.edges[-1]
        starts = [
            instants.earliest[part.has_reading].min(initial=end)
            for part, instants in zip(self._parts, previous.axis.instants, strict=True)
            if id(part) not in ids
        ]
        duration = timedelta(seconds=int(end - min(starts, default=end))) + APPENDED_DURATION
        return (
            [duration, REPLACED_DURATION] if duration < REPLACED_DURATION else [REPLACED_DURATION]
        )

    def _splice_tail(
        self,
        previous: AssemblyResult,
        parts: list[ParsedFile],
        settings: DataSettings,
        span: Span,
        duration: timedelta,
    ) -> AssemblyResult | None:
        """Assemble only the last `duration`. Return None if earlier steps may have changed."""
        old, interval = previous.panel, previous.panel.timeline.interval
        overlap = math.ceil(OVERLAP_DURATION / interval)
        tail = assemble_panel(parts, settings, Span(duration + overlap * interval))
        new, edges = tail.panel, previous.axis.edges
        # The steps of `old` at which `new` starts, `new` takes over, and the result starts.
        offset, remainder = divmod(new.timeline.start - old.timeline.start, interval)
        join, stop = offset + overlap, offset + len(new)
        start = max(0, stop - 1 - math.ceil(span.length / interval))
        if remainder or not start < offset < join <= len(old) <= stop:
            return None
        if (new.timeline.timezone, new.channels) != (old.timeline.timezone, old.channels):
            return None

        old_ids, new_ids = set(map(id, self._parts)), set(map(id, parts))
        for part, instants in zip(
            [*self._parts, *parts], previous.axis.instants + tail.axis.instants, strict=True
        ):
            is_changed = not (id(part) in old_ids and id(part) in new_ids)
            if (
                is_changed
                and ((instants.latest >= edges[start]) & (instants.earliest < edges[join])).any()
            ):
                return None
        if not (panel := _splice_panels(old, new, start, offset, join)):
            return None
        all_edges = np.r_[edges[start:join], tail.axis.edges[overlap:]]
        axis = replace(tail.axis, timeline=panel.timeline, edges=all_edges)
        return tail._replace(panel=panel, axis=axis, first_readings=previous.first_readings)


def _splice_panels(old: Panel, new: Panel, start: int, offset: int, join: int) -> Panel | None:
    """Return `old[start:join]` and the rest of `new`, or None if they do not match."""
    index_by_id = build_index(old.locations)
    if not index_by_id.keys() >= set(new.locations):
        return None
    columns, overlap = [index_by_id[id_] for id_ in new.locations], join - offset
    tail = np.full((len(new), *old.values.shape[1:]), np.nan, np.float32)
    has_same_locations = new.locations == old.locations  # a slice is much faster
    tail[:, slice(None) if has_same_locations else columns] = np.where(
        new.observed, new.values, np.nan
    )
    expected = np.where(old.observed[offset:join], old.values[offset:join], np.nan)
    if not np.array_equal(tail[:overlap], expected, equal_nan=True):
        return None

    kept_count = join - start
    shape = (kept_count + len(new) - overlap, *tail.shape[1:])
    values, observed = (allocate_file_backed(shape, x, is_zeroed=False) for x in (np.float32, bool))
    np.concatenate([old.values[start:join], tail[overlap:]], out=values)
    np.concatenate([old.observed[start:join], ~np.isnan(tail[overlap:])], out=observed)
    fill_gaps(values[kept_count - 1 :], observed[kept_count - 1 :])
    first_steps = find_first_steps(observed)
    if np.delete((first_steps >= len(values)).all(1), columns).any():
        return None  # that location may no longer have a row in the span
    for location, channel in np.argwhere(first_steps):  # filled from steps that are now dropped
        values[: first_steps[location, channel], location, channel] = np.nan
    timeline = replace(old.timeline, start=old.timeline.start + start * old.timeline.interval)
    weather = np.empty((len(values), 0), np.float32)
    return replace(old, values=values, observed=observed, weather=weather, timeline=timeline)
