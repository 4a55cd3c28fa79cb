"""Muon (Jordan et al., 2024) for a model's hidden matrices, and AdamW for the rest of it.

Muon makes each update orthogonal, so that weak directions learn as fast as strong ones. torch's
own does that in bfloat16, which most CPUs only emulate, and leaves the rest to a second optimiser.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
UPDATE_RMS = 0.2  # typical of AdamW's updates, so that one learning rate serves both


class Muon(torch.optim.AdamW):
    """Updates `matrices`, a subset of `parameters`, with Muon, and the others with AdamW."""

    def __init__(
        self, parameters: Iterable[Tensor], matrices: Iterable[Tensor], weight_decay: float
    ) -> None:
        super().__init__(parameters, weight_decay=weight_decay, fused=True)
        # Matrices are orthogonalised in batches. A CPU batches those of one shape. A GPU pads all
        # with zeros into one, which changes no result and takes the fewest kernels.
        self._batches: dict[torch.Size | None, list[Tensor]] = defaultdict(list)
        for matrix in matrices:
            self._batches[matrix.shape if matrix.is_cpu else None].append(matrix)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate, decay = (self.param_groups[0][key] for key in ("lr", "weight_decay"))
        gradients = {w: w.grad for weights in self._batches.values() for w in weights}
        for weights in self._batches.values():
            updates = list(self._apply_momentum(weights))
            _orthogonalise_(updates)
            torch._foreach_mul_(updates, [UPDATE_RMS * max(w.shape) ** 0.5 for w in weights])
            torch._foreach_add_(updates, weights, alpha=decay)
            torch._foreach_mul_(updates, rate)
            torch._foreach_sub_(weights, updates)
            for weight in weights:
                weight.grad = None  # so that AdamW skips it
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient

    def _apply_momentum(self, weights: list[Tensor]) -> Sequence[Tensor]:
        """Update the momenta of `weights`, and return their gradients with Nesterov momentum."""
        for weight in weights:
            if not (state := self.state[weight]):  # AdamW looks for a step in each that it loads
                state.update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
        gradients: list[Any] = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        return torch._foreach_lerp(gradients, momenta, MOMENTUM)


def _orthogonalise_(matrices: Sequence[Tensor]) -> None:
    """In place, by five Newton-Schulz iterations on one batch with the longer sides last."""
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    x = wide[0].new_zeros(len(wide), *map(max, zip(*(m.shape for m in wide), strict=True)))
    for padded, matrix in zip(x, wide, strict=True):
        padded[: len(matrix), : matrix.shape[1]] = matrix
    a, b, c = NEWTON_SCHULZ
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    for padded, matrix in zip(x, wide, strict=True):
        matrix.copy_(padded[: len(matrix), : matrix.shape[1]])
