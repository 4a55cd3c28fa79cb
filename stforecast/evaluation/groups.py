"""Forecasts of groups of locations, from the forecasts of their members."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from stforecast.data.groups import Group

ERROR_CORRELATION = 0.1  # between members, before the calibration on each group's own errors


class GroupAggregator:
    """Aggregates over locations. In shapes, R is the number of `groups`.

    Args:
        groups: A member that is not in `locations` is ignored.
        locations: The N ids, which may repeat.
    """

    def __init__(self, groups: Sequence[Group], locations: Sequence[str]) -> None:
        indices = defaultdict(list)
        for index, id_ in enumerate(locations):
            indices[id_].append(index)
        pairs = [
            (group_index, index)
            for group_index, group in enumerate(groups)
            for id_ in group.locations
            for index in indices[id_]
        ]
        self._groups, self._members = torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).T
        self._is_mean = torch.tensor([group.method == "mean" for group in groups])[:, None]

    def sum_members(self, x: Tensor) -> Tensor:
        """Return the sums [..., R, K] of `x` [..., N, K]."""
        totals = torch.zeros(*x.shape[:-2], len(self._is_mean), x.shape[-1], device=x.device)
        groups, members = self._groups.to(x.device), self._members.to(x.device)
        return totals.index_add_(-2, groups, x.index_select(-2, members).float())

    def aggregate_values(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return each group's sum or mean over the members in `mask`; NaN if there is none."""
        return self.sum_members(values.where(mask, 0)) / self._get_divisor(mask)

    def aggregate_offsets(self, offsets: Tensor, mask: Tensor) -> Tensor:
        """Return uncalibrated offsets [G, ..., R, K] from the members' `offsets` [G, ..., N, K].

        Each quantile is aggregated separately, which keeps the members' skew. A member without an
        interval counts as one of average width.
        """
        has_offsets = mask & ~offsets[0].isnan()
        offsets = offsets.where(has_offsets, 0)
        ratio = self.sum_members(mask) / self.sum_members(has_offsets)
        independent = ratio * self.sum_members(offsets.square())
        dependent = ratio * self.sum_members(offsets)
        width = independent.lerp(dependent.square(), ERROR_CORRELATION).sqrt()
        return width.copysign(dependent) / self._get_divisor(mask)

    def _get_divisor(self, mask: Tensor) -> Tensor:
        counts = self.sum_members(mask)
        return counts.where(self._is_mean.to(mask.device), 1).where(counts > 0, torch.nan)
