"""Batches, gathered by index on demand. Sliding windows are never materialised.

`stforecast.data` has the legend of the axes in shapes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stforecast.data.effects import CovariateLoader, EffectModel, Effects
from stforecast.data.panel import Panel
from stforecast.data.prefetching import can_prefetch, prefetch_rows
from stforecast.data.references import ReferenceLags, ReferenceLoader, References
from stforecast.data.rolling_means import RollingMeans
from stforecast.data.step_sampling import StepSampler
from stforecast.data.tensors import convert_to_tensor, gather_rows

MAX_GPU_MEMORY_FRACTION = 0.25  # of free GPU memory; a larger panel stays on the CPU

Origins = np.ndarray | Tensor  # [B] time step indices


@dataclass(frozen=True)
class Task:
    """The dimensions of a forecasting problem, which suffice to build a model for it.

    Bundles store these fields by name.

    Attributes:
        locations: The number of locations, N.
        channels: The number of input channels, C.
        targets: The indices of the K channels to forecast.
        horizon: The number of time steps to forecast, Q.
        slots_per_day: The number of time steps in 24 hours.
        weather: The number of weather columns, W.
        grid: The numbers of rows and columns, or None unless the locations are grid cells.
        edges: The number of edges of the road graph, without self loops; 0 without a graph.
        covariates: The number of covariates, F. Each category of a text column is one.
    """

    locations: int
    channels: int
    targets: tuple[int, ...]
    horizon: int
    slots_per_day: int
    weather: int
    grid: tuple[int, int] | None
    edges: int = 0
    covariates: int = 0

    @classmethod
    def from_panel(cls, panel: Panel, targets: tuple[int, ...], horizon: int) -> "Task":
        """Return the task of forecasting the channels `targets` of `panel` for `horizon` steps."""
        _, location_count, channel_count = panel.values.shape
        return cls(
            locations=location_count,
            channels=channel_count,
            targets=targets,
            horizon=horizon,
            slots_per_day=panel.timeline.slots_per_day,
            weather=len(panel.weather_names),
            grid=panel.grid,
            edges=len(panel.graph.weights) if panel.graph else 0,
            covariates=len(panel.covariates),
        )


@dataclass(frozen=True)
class Lags:
    """The time steps that a model reads, relative to the origin.

    The lag axis of a Batch has length L = recent + len(days) * (Q + 2 * margin). It holds the
    recent steps and then one window for each of `days`, each in chronological order.

    Attributes:
        recent: The number of steps up to and including the origin, P.
        days: Offsets in days. The window of offset d holds the steps at which the local clock
            showed the times of the Q target steps, d days earlier.
        margin: The number of additional steps at each end of each day's window.
        spans: The lengths in steps of the rolling means in `Batch.means`. Each is at least
            `rolling_means.BLOCK_STEPS`, and is rounded down to a multiple of it.
        window: If set, it replaces Q in each day's window, which then covers the first steps only.
        references: The earlier days to read for each target step, at any distance from the origin.
        sampled_steps: If set, a training sample has at most this many target steps, S.
    """

    recent: int
    days: tuple[int, ...] = ()
    margin: int = 0
    spans: tuple[int, ...] = ()
    window: int | None = None
    references: ReferenceLags | None = None
    sampled_steps: int | None = None

    @property
    def max_days(self) -> int:
        """The age in days of the earliest day that is read."""
        return max([*self.days, self.references.max_days if self.references else 0])


class Batch(NamedTuple):
    """The inputs of a model, in original units. They include no reading from after an origin.

    With covariates, the readings are without their effects (see `EffectTable.remove_effects`).

    Attributes:
        values: [B, L, N, C] float32, the latest reading at each lag (see Lags). NaN before a
            location's first reading, and at a lag that is before step 0, after the origin, or at
            a time that the local clock skipped.
        observed: [B, L, N, C] bool, whether the value was measured at that step.
        means: [B, 1 + len(days), len(spans), N, C] float32, rolling means that end at the origin,
            and then at its local time on each of `Lags.days`. NaN where a span starts before a
            location's first reading.
        day: [B] int64, the origin's local date in days since 1970-01-01.
        weekday: [B, P + Q] int64, of the recent steps and then of the target steps. Monday is 0.
        slot: [B, P + Q] int64, the index within the local day of the same steps.
        holiday: [B, L + Q] bool, of the lags and then of the target steps.
        weather: [B, W] float32, at the origin. NaN where unknown.
        steps: [B, S] int64, the steps to forecast, from 1. They are 1 to Q, except in the training
            of a model with `Lags.sampled_steps`.
        references: Of those steps, if `Lags.references` is set.
        future_covariates: [B, S, N, F] float32, at those steps. NaN where unknown.
        effects: [B, S, N, K], at those steps. Calling a Forecaster applies them to its output.
    """

    values: Tensor
    observed: Tensor
    means: Tensor
    day: Tensor
    weekday: Tensor
    slot: Tensor
    holiday: Tensor
    weather: Tensor
    steps: Tensor
    references: References | None
    future_covariates: Tensor
    effects: Effects | None


class TargetBatch(NamedTuple):
    """The readings of the target channels at the Q steps after each origin.

    Attributes:
        values: [B, Q, N, K] float32, in original units. 0 where not observed.
        observed: [B, Q, N, K] bool.
    """

    values: Tensor
    observed: Tensor


class BatchLoader:
    """Gathers the inputs and the targets of any origins from a panel.

    Args:
        panel: The readings.
        task: Gives the horizon and the target channels.
        lags: The time steps that each Batch contains.
        device: The device of the returned tensors.
        effect_model: Fitted on the covariates of `panel`. Without it, they are ignored.

    Attributes:
        data_device: The device that holds the panel and gathers from it: `device`, or the CPU if
            the panel exceeds MAX_GPU_MEMORY_FRACTION of the free GPU memory.
    """

    def __init__(
        self,
        panel: Panel,
        task: Task,
        lags: Lags,
        device: torch.device | str = "cpu",
        effect_model: EffectModel | None = None,
    ) -> None:
        self._device = torch.device(device)
        fits_on_device = _fits_on_device(panel, self._device, 3 if effect_model else 1)
        self.data_device = self._device if fits_on_device else torch.device("cpu")

        def to_tensor(array: np.ndarray) -> Tensor:
            return convert_to_tensor(array).to(self.data_device)

        self._values, self._observed = to_tensor(panel.values), to_tensor(panel.observed)
        self._raw_values, self._raw_observed = self._values, self._observed
        self._covariates = effect_model and CovariateLoader(
            panel, task.targets, task.horizon, effect_model, self.data_device
        )
        inputs = self._covariates.inputs if self._covariates else panel
        if inputs is not panel:
            self._values, self._observed = to_tensor(inputs.values), to_tensor(inputs.observed)
        is_mapped = self.data_device.type == "cpu" and can_prefetch(inputs.values)
        self._mapped_tables = [inputs.values, inputs.observed] if is_mapped else []
        self._weather, self._targets = to_tensor(panel.weather), to_tensor(np.array(task.targets))
        self.sampler = StepSampler(
            panel, task.targets, task.horizon, lags.sampled_steps, self.data_device
        )
        self._references = lags.references and ReferenceLoader(
            inputs, task.targets, task.horizon, lags.references, self.data_device
        )
        self._means = RollingMeans(inputs, lags.spans, self.data_device) if lags.spans else None
        self._recent_offsets = to_tensor(np.arange(1 - lags.recent, 1))
        self._target_offsets = to_tensor(np.arange(1, task.horizon + 1))
        window = lags.window or task.horizon
        self._window_offsets = to_tensor(np.arange(1 - lags.margin, window + lags.margin + 1))
        # Lookup tables by step. Negative steps come last, so that negative indices select them.
        timeline, stop_step = panel.timeline, len(panel) + task.horizon + lags.margin
        steps = np.r_[0:stop_step, -max(lags.recent, lags.margin) : 0]
        self._weekday, self._slot = map(to_tensor, timeline.get_calendar(steps))
        self._day = to_tensor(timeline.get_epoch_days(steps))
        self._holiday = to_tensor(timeline.is_holiday(steps))
        days = np.array(lags.days, np.int64)[:, None]
        self._shifted_steps = to_tensor(timeline.shift_back_days(steps, days))

    def move_to_device(self, origins: Origins) -> Tensor:
        """Copy `origins` [B] to `data_device` asynchronously."""
        return torch.as_tensor(origins).to(self.data_device, non_blocking=True)

    def prefetch_samples(self, samples: Origins) -> None:
        """Start to read the lags and targets of `samples` [B], if the panel is large and mapped."""
        if self._mapped_tables:
            origins, offsets = self.sampler.get_steps(self.move_to_device(samples), sampled=True)
            origins = origins[:, None]
            steps = self._get_lag_steps(origins, self._shifted_steps), origins + offsets
            prefetch_rows(self._mapped_tables, torch.cat(steps, 1).numpy().ravel())

    def load_inputs(self, origins: Origins, sampled: bool = False) -> Batch:
        """Return the model inputs for `origins` [B], each of which is in range(T).

        With `sampled`, they are samples of `sampler`, which has drawn the steps to forecast.
        """
        return self._gather_inputs(origins, sampled, is_complete=True)

    def load_recent_inputs(self, origins: Origins) -> Batch:
        """Like `load_inputs`, without the earlier days, the rolling means and the references."""
        return self._gather_inputs(origins, sampled=False, is_complete=False)

    def _gather_inputs(self, origins: Origins, sampled: bool, is_complete: bool) -> Batch:
        origins, offsets = self.sampler.get_steps(self.move_to_device(origins), sampled)
        references, shifted_steps = None, self._shifted_steps[: None if is_complete else 0]
        if self._references and is_complete:
            references = self._references.load_references(origins, origins[:, None] + offsets)
            references = References(*self._move_outputs(*references))
        weather, day, origins = self._weather[origins], self._day[origins], origins[:, None]
        lag_steps = self._get_lag_steps(origins, shifted_steps)
        recent_steps = lag_steps[:, : len(self._recent_offsets)]
        target_steps = origins + self._target_offsets
        is_valid = (lag_steps >= 0) & (lag_steps <= origins)
        lag_steps = lag_steps * is_valid
        values = _fill_rows(gather_rows(self._values, lag_steps), ~is_valid, torch.nan)
        observed = _fill_rows(gather_rows(self._observed, lag_steps), ~is_valid, False)
        end_steps = torch.cat([origins, shifted_steps[:, origins[:, 0]].T], 1)
        if self._means and is_complete:
            means = self._means.compute_means(end_steps)
        else:
            means = values.new_empty(*end_steps.shape, 0, *values.shape[2:])
        steps = torch.cat([recent_steps, target_steps], 1)
        holiday = torch.cat([self._holiday[lag_steps] & is_valid, self._holiday[target_steps]], 1)
        calendar = (day, self._weekday[steps], self._slot[steps], holiday)
        tensors = self._move_outputs(values, observed, means, *calendar, weather, offsets)
        return Batch._make([*tensors, references, *self._load_covariates(origins + offsets)])

    def _get_lag_steps(self, origins: Tensor, shifted_steps: Tensor) -> Tensor:
        """Return [B, L] for `origins` [B, 1]: the recent steps, then each earlier day's window."""
        window_steps = shifted_steps[:, origins + self._window_offsets].transpose(0, 1).flatten(1)
        return torch.cat([origins + self._recent_offsets, window_steps], 1)

    def load_targets(self, origins: Origins, sampled: bool = False) -> TargetBatch:
        """Return the targets of `origins` [B], each of which is in range(T - Q)."""
        origins, offsets = self.sampler.get_steps(self.move_to_device(origins), sampled)
        steps = origins[:, None] + offsets
        values, observed = (gather_rows(x, steps) for x in (self._raw_values, self._raw_observed))
        if values.shape[-1] > 1:
            values, observed = values[..., self._targets], observed[..., self._targets]
        return TargetBatch(*self._move_outputs(values.where(observed, 0), observed))

    def _load_covariates(self, steps: Tensor) -> tuple[Tensor, Effects | None]:
        shape = (*steps.shape, self._values.shape[1])
        if not self._covariates:
            return torch.empty(*shape, 0, device=self._device), None
        (values,) = self._move_outputs(self._covariates.load_values(steps))
        effects = self._covariates.load_effects(steps)
        return values.expand(*shape, -1), Effects(
            *self._move_outputs(*effects)
        ) if effects else None

    def _move_outputs(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self._device, non_blocking=True) for tensor in tensors]


def _fits_on_device(panel: Panel, device: torch.device, copy_count: int) -> bool:
    if device.type != "cuda":
        return True
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return (
        copy_count * (panel.values.nbytes + panel.observed.nbytes)
        < MAX_GPU_MEMORY_FRACTION * free_bytes
    )


def _fill_rows(x: Tensor, row_mask: Tensor, value: float) -> Tensor:
    """Fill the rows of `x` [B, L, N, C] that `row_mask` [B, L] selects, in place."""
    # Boolean indexing visits only those rows, but would synchronise a GPU.
    if x.is_cpu and not torch.compiler.is_dynamo_compiling():
        x.numpy()[row_mask.numpy()] = value
        return x
    return x.masked_fill_(row_mask[..., None, None], value)
