"""The decoder of long horizons: an MLP for each target, which weighs corrections to a base.

It has no parameter for a location or a date, so it cannot memorise a period. Tensors have their
features on the first axis, which makes each feature contiguous.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stforecast.data.batches import Batch, Task
from stforecast.data.references import REST_DAY, SATURDAY, References
from stforecast.models.mixer.corrections import (
    CORRECTION_NAMES,
    FEATURE_NAMES,
    RATIO_NAMES,
    SPAN_COUNT,
    compute_corrections,
)
from stforecast.models.mixer.level_shifts import shift_levels
from stforecast.models.quantiles import GAP_COUNT, create_gap_matrix

TIME_NAMES = (
    *("constant", "sine", "cosine", "saturday", "rest_day", "holiday", "is_direct", "log_step"),
    *("decay_3_steps", "decay_12_steps", "decay_1_day", "decay_5_days"),
    *("origin_sine", "origin_cosine", "origin_non_working", "day_type_changes"),
)
TERM_NAMES = (*CORRECTION_NAMES, *RATIO_NAMES, "constant", "direct")
# The coefficient of a term before training, as a multiple of a time feature. It decides what the
# training data cannot, such as the first holiday.
PRIOR_COEFFICIENTS = {
    ("robust_week_mean", "constant"): 0.5,
    ("same_type_deviation", "constant"): 0.15,
    ("same_type_deviation", "decay_5_days"): 0.15,
    ("location_1_step", "decay_3_steps"): 0.4,
    ("location_12_steps", "decay_1_day"): 0.1,
    ("location_1_day", "decay_5_days"): 0.2,
    ("rest_day_mean", "holiday"): 0.7,
    ("unusual_date_year", "constant"): 0.4,
}
LEARNED_GAIN = 0.3  # of the learned part of a coefficient
DIRECT_DECAY_HOURS = 4  # of the encoder's share in the forecast before training
QUANTILE_SCALE = 0.4  # in units of the typical error
CPU_CHUNK_TARGETS = 2**15  # decoded at once, so that they stay in the cache


class Encoding(NamedTuple):
    """What the decoder needs of the origin.

    Attributes:
        state: [N, B, D], the encoder's.
        direct: [B, window, N, K], its forecast of the first steps.
        latest: [B, 1, N, K], the latest readings.
        usual: [N, K], each location's training mean.
        scale: [N, K], half of its standard deviation.
        size: [N, K], the logarithm of that relative to the network's.
        holiday_gain: [], 0 if training had no holiday, and else 1.
    """

    state: Tensor
    direct: Tensor
    latest: Tensor
    usual: Tensor
    scale: Tensor
    size: Tensor
    holiday_gain: Tensor


class Decoder(nn.Module):
    """Forecasts any steps of the horizon independently of each other.

    Args:
        task: The dimensions of the problem.
        state_width: D.
        width: The size of the hidden layers.
        shift_probability: That training simulates a change of a location's level.
    """

    prior: Tensor  # [TERM_NAMES, TIME_NAMES]
    gap_matrix: Tensor

    def __init__(self, task: Task, state_width: int, width: int, shift_probability: float) -> None:
        super().__init__()
        self.task, self.shift_probability = task, shift_probability
        input_names = (*CORRECTION_NAMES, *FEATURE_NAMES, "direct")
        self.target = nn.Linear(len(input_names), width, bias=False)
        self.origin = nn.Linear(3 * SPAN_COUNT + 1, width, bias=False)
        self.state = nn.Linear(state_width, width * len(task.targets), bias=False)
        self.time = nn.Linear(len(TIME_NAMES), width, bias=False)
        self.hidden = nn.Linear(width, width)
        self.head = nn.Linear(width, len(TERM_NAMES) + GAP_COUNT)
        self.time_head = nn.Linear(len(TIME_NAMES), len(TERM_NAMES), bias=False)
        self.head.weight.data *= 0.1
        self.head.bias.data *= 0
        self.time_head.weight.data *= 0
        # A warm start may be the first run that has the previous year.
        self.target.weight.data[:, [name.endswith("year") for name in input_names]] = 0
        self.prior = nn.Buffer(torch.zeros(len(TERM_NAMES), len(TIME_NAMES)))
        for (term, feature), coefficient in PRIOR_COEFFICIENTS.items():
            self.prior[TERM_NAMES.index(term), TIME_NAMES.index(feature)] = coefficient
        self.gap_matrix = nn.Buffer(create_gap_matrix(), persistent=False)

    def forward(self, batch: Batch, encoding: Encoding) -> Tensor:
        """Return the quantiles [B, S, N, K, G] of `batch.steps`."""
        references, steps = batch.references, batch.steps
        assert references is not None
        slots = batch.slot[:, -self.task.horizon - 1 :].gather(1, F.pad(steps, (1, 0)))
        angles = slots.to(self.prior.dtype) * (math.tau / self.task.slots_per_day)
        clock = torch.stack([angles.sin(), angles.cos()])  # at the origin, then at the targets
        if self.training and self.shift_probability:
            lead_days = steps / self.task.slots_per_day
            references = shift_levels(references, self.shift_probability, lead_days, clock)
        time = self._encode_time(batch, references, clock, encoding)
        state = self.state(encoding.state).unflatten(-1, (len(self.task.targets), -1))
        encoding = encoding._replace(state=state.permute(3, 1, 0, 2).contiguous()[:, :, None])
        size = steps.shape[1]
        if steps.is_cpu and not self.training:
            size = max(8, CPU_CHUNK_TARGETS // encoding.latest.numel())
        chunks = [
            self._decode_steps(
                references.select_steps(part), steps[:, part], time[:, :, part], encoding
            )
            for part in (slice(start, start + size) for start in range(0, steps.shape[1], size))
        ]
        return torch.cat(chunks, 2).movedim(0, -1)

    def _encode_time(
        self, batch: Batch, references: References, clock: Tensor, encoding: Encoding
    ) -> Tensor:
        """Return the features [TIME_NAMES, B, S, 1, 1]."""
        horizon, day_type = self.task.horizon, references.day_types[0]
        steps = batch.steps.to(clock.dtype)
        days = steps / self.task.slots_per_day
        holiday = batch.holiday[:, -horizon:].gather(1, batch.steps - 1)
        was_non_working = references.origin_day_type[:, None] >= SATURDAY
        origin = [*clock[..., :1], was_non_working, was_non_working != (day_type >= SATURDAY)]
        features = [
            torch.ones_like(steps),
            *clock[..., 1:],
            *(day_type == SATURDAY, day_type == REST_DAY, holiday),
            *(steps <= encoding.direct.shape[1], steps.log() / 4),
            *((-lead).exp() for lead in (steps / 3, steps / 12, days, days / 5)),
            *(feature * (-days / 3).exp() for feature in origin),
        ]
        return torch.stack(features)[..., None, None]

    def _decode_steps(
        self, references: References, steps: Tensor, time: Tensor, encoding: Encoding
    ) -> Tensor:
        """Return the quantiles [G, B, S, N, K]."""
        base, unit, level, corrections, features, ratios = compute_corrections(
            references, encoding.latest, encoding.usual, encoding.scale
        )
        is_direct = time[TIME_NAMES.index("is_direct")]
        indices = (steps - 1).clamp(max=encoding.direct.shape[1] - 1)[..., None, None]
        direct = (encoding.direct.gather(1, indices.expand_as(base)) - base) / unit * is_direct
        lead_hours = steps[..., None, None] * (24 / self.task.slots_per_day)
        direct_share = (-lead_hours / DIRECT_DECAY_HOURS).exp() * is_direct
        prior = (self.prior @ time.flatten(1)).view(-1, *time.shape[1:]) * (1 - direct_share)
        time = time.clone()
        time[TIME_NAMES.index("holiday")] *= encoding.holiday_gain  # else no weight was learned

        inputs = torch.cat([corrections, features, direct.detach()[None]])
        inputs.div_(inputs.abs().mul_(0.3).add_(1))  # bounds outliers
        origin = torch.cat([3 * ratios, encoding.size.expand_as(ratios[:1])])
        h = _apply_layer(self.target, inputs).add_(_apply_layer(self.origin, origin))
        h = h.add_(_apply_layer(self.time, time)).addcmul_(encoding.state, is_direct).relu_()
        outputs = _apply_layer(self.head, _apply_layer(self.hidden, h).relu_())
        learned, gaps = outputs.split([len(TERM_NAMES), GAP_COUNT])

        # The coefficients are in units of LEARNED_GAIN. The last is that of `direct`.
        coefficients = learned + (_apply_layer(self.time_head, time) + prior / LEARNED_GAIN)
        constant = torch.ones_like(base[None])
        terms = torch.cat([corrections, ratios[: len(RATIO_NAMES)] * level, constant])
        coefficients, direct_coefficient = coefficients.split([len(terms), 1])
        change = (coefficients * terms).sum(0) + direct_coefficient[0] * direct
        median = base + unit * (LEARNED_GAIN * change + direct_share * direct)
        offsets = self.gap_matrix.T @ (gaps.clamp(max=5) - 0.4).exp().flatten(1)
        return torch.addcmul(median, offsets.view(-1, *base.shape), QUANTILE_SCALE * unit)


def _apply_layer(layer: nn.Linear, x: Tensor) -> Tensor:
    """Apply `layer` along the first axis of `x`."""
    y = layer.weight @ x.flatten(1)
    return (y if layer.bias is None else y.add_(layer.bias[:, None])).view(-1, *x.shape[1:])
