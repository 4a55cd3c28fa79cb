"""The mixer's residual block, which passes messages between locations."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from stforecast.models.mixer.settings import MixerSettings


class MixerBlock(nn.Module):
    """An MLP on a location's state, a weighted mean of its neighbours, and one of a few hubs.

    Each hub is a weighted mean over all locations, so the cost is linear in their number.
    """

    def __init__(self, settings: "MixerSettings", location_count: int) -> None:
        super().__init__()
        width, message_size, self.dropout = settings.width, settings.width // 4, settings.dropout
        self.norm = nn.LayerNorm(width)
        self.send = nn.Linear(width, 2 * message_size)  # messages to neighbours, and to hubs
        # The logits of the three weighted means.
        self.edges = nn.Parameter(torch.zeros(location_count, settings.neighbours))
        self.to_hubs = nn.Parameter(0.5 * torch.randn(settings.hubs, location_count))
        self.from_hubs = nn.Parameter(0.5 * torch.randn(location_count, settings.hubs))
        self.hidden = nn.Linear(width + 2 * message_size, 2 * width)
        self.output = nn.Linear(2 * width, width)

    def forward(self, h: Tensor, neighbours: Tensor) -> Tensor:
        """Update the states `h` [N, B, D], given the location indices `neighbours` [N, count]."""
        x = self.norm(h)
        neighbour_messages, hub_messages = (part.flatten(1) for part in self.send(x).chunk(2, -1))
        neighbour_mean = F.embedding_bag(
            neighbours,
            neighbour_messages.to(h.dtype),
            mode="sum",
            per_sample_weights=self.edges.softmax(1),
        )
        hub_mean = self.from_hubs.softmax(1) @ (self.to_hubs.softmax(1) @ hub_messages)
        x = torch.cat(
            [x, *(mean.view(*h.shape[:2], -1) for mean in (neighbour_mean, hub_mean))], -1
        )
        y = self.output(self.hidden(x).relu())
        return h.addcmul(y, F.dropout(torch.ones_like(h[..., :1]), self.dropout, self.training))
