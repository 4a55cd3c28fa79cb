"""The rows of the `origin_blocks` table: test errors over time, for significance tests."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from stforecast.data.timeline import Timeline
from stforecast.storage.tables import Row

MAX_BLOCKS = 512


def iter_origin_block_rows(
    by_origin: np.ndarray, origins: np.ndarray, timeline: Timeline, channels: Sequence[str]
) -> Iterator[Row]:
    """Pool one model's errors in blocks of equal duration. Omit a block that has no target.

    Args:
        by_origin: [3, T, K], as in `ErrorSums`.
        origins: The scored origins, in ascending order.
        timeline: Converts an origin to a timestamp.
        channels: The K names of the target channels.
    """
    first, stop = int(origins[0]), int(origins[-1]) + 1
    block_steps = math.ceil((stop - first) / MAX_BLOCKS)
    starts = np.arange(first, stop, block_steps)
    counts, absolute, squared = np.add.reduceat(by_origin[:, :stop], starts, axis=1)
    times = timeline.get_timestamps(starts).to_pydatetime()
    for block, k in np.argwhere(counts).tolist():
        yield {
            "channel": channels[k],
            "block": block,
            "start": times[block],
            "block_steps": block_steps,
            "step_seconds": timeline.interval.total_seconds(),
            "mae": absolute[block, k] / counts[block, k],
            "mse": squared[block, k] / counts[block, k],
            "count": int(counts[block, k]),
        }
