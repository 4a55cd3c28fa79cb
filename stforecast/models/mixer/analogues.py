"""Analogues: means of earlier days at the same local time, weighted by similarity to today.

In shapes, R is the number of earlier days, and V the number of features of each: the P recent
steps, the Q target steps, the P steps after those, and the rolling means.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class EarlierDays(NamedTuple):
    """The candidates of the attention.

    Attributes:
        values: [N, B, K, R, V], differences from the latest reading (for rolling means, from
            today's), divided by the location's scale. 0 where unknown.
        missing_fraction: [N, B, K, R], of the recent and the target steps.
        day_type_match: [B, R], the fraction of target steps for which that day and today are both
            working days or both non-working days.
    """

    values: Tensor
    missing_fraction: Tensor
    day_type_match: Tensor


class AnalogueAttention(nn.Module):
    """Attention over earlier days. It has few parameters, so it tolerates any days being missing.

    Args:
        ages: The age in days of each of the R earlier days. Equal ages share a bias.
        head_count: H.
        dropout: The probability that training masks a day.
    """

    def __init__(self, ages: list[int], head_count: int, dropout: float) -> None:
        super().__init__()
        self.dropout, unique_ages = dropout, sorted(set(ages))
        bias_indices = [unique_ages.index(age) for age in ages]
        self.age = nn.Buffer(torch.tensor(bias_indices), persistent=False)
        # Initially odd heads favour the same weekday, and later heads favour a small distance.
        is_same_weekday = torch.tensor(unique_ages) % 7 == 0
        self.bias = nn.Parameter(2.0 * (torch.arange(head_count)[:, None] % 2) * is_same_weekday)
        # The coefficients of the log distance and of `day_type_match` in the scores.
        self.likeness = nn.Parameter(torch.linspace(1, 6, head_count)[:, None])
        self.same_kind = nn.Parameter(torch.full((head_count, 1), 2.0))

    def forward(self, recent: Tensor, days: EarlierDays) -> tuple[Tensor, Tensor]:
        """Attend to `days`, given today's `recent` steps [N, B, K, P].

        Returns:
            Each head's weighted mean of the days, [N, B, K, H, V], and its concentration,
            [N, B, K, H]: the sum of its squared weights, which is 1 if it uses a single day.
        """
        missing = days.missing_fraction
        if self.training:  # makes the model robust to any one day being missing
            is_dropped = torch.rand(days.day_type_match.shape, device=missing.device) < self.dropout
            missing = missing.maximum(is_dropped[:, None])
        scores = self.bias[:, self.age] + self.same_kind * days.day_type_match[:, None, None]
        scores = scores - self.likeness * compute_log_distance(days.values, recent)[..., None, :]
        observed = (1 - missing)[..., None, :]
        weights = (scores + 8 * observed.clamp(min=1e-3).log()).softmax(-1) * (observed > 0)
        return weights @ days.values, weights.square().sum(-1)


def compute_log_distance(days: Tensor, recent: Tensor) -> Tensor:
    """Return the log mean absolute difference [..., R] of `days` [..., R, V] from `recent`."""
    return ((days[..., : recent.shape[-1]] - recent[..., None, :]).abs().mean(-1) + 0.01).log()
