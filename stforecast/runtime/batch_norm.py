"""BatchNorm over the samples of all workers, so that their number does not change the model."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> None:
    """Convert the model's BatchNorm layers in place."""
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and not isinstance(layer, _CpuSyncBatchNorm):
            # In place, with the same state. A subclass's `forward` calls the synchronised one.
            layer.__class__ = type(type(layer).__name__, (type(layer), _CpuSyncBatchNorm), {})


class _AllReduceSum(torch.autograd.Function):
    """A differentiable sum over all workers. Torch's public one is deprecated."""

    @staticmethod
    def forward(context: Any, summand: Tensor) -> Tensor:
        total = summand.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradient)


class _CpuSyncBatchNorm(_BatchNorm):
    """Replaces `nn.SyncBatchNorm`, which rejects CPU tensors."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        axes, x_float32 = (0, *range(2, x.ndim)), x.float()
        sums = [
            x_float32.sum(axes),
            x_float32.square().sum(axes),
            x_float32.new_full(x.shape[1:2], x[:, 0].numel()),
        ]
        total, squares, count = _AllReduceSum.apply(torch.stack(sums).double())
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0).float()
        self._update_statistics(mean.float(), variance * (count / (count - 1)).float())
        gain = (1 if self.weight is None else self.weight) * (variance + self.eps).rsqrt()
        shift = (0 if self.bias is None else self.bias) - mean.float() * gain
        shape = -1, *[1] * (x.ndim - 2)
        return torch.addcmul(shift.view(shape), x_float32, gain.view(shape)).to(x.dtype)

    @torch.no_grad()
    def _update_statistics(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, weight)
        self.running_var.lerp_(variance, weight)
