"""The Forecaster around a plain `nn.Module` that maps z-scores to z-scores."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from stforecast.data.batches import Batch, Lags, Task
from stforecast.data.panel import Panel
from stforecast.errors import UserError
from stforecast.models.base import Forecaster
from stforecast.storage.array_cache import ArrayCache

INPUT_NAMES = ("mask", "time_of_day", "day_of_week", "adjacency")
CPU_MICRO_BATCH_INPUTS = 2**17  # locations x steps x samples; the hidden width is unknown


@dataclass(frozen=True, kw_only=True)
class ModuleTask(Task):
    """The `task` that a plain module's constructor receives.

    Attributes:
        history: The number of input steps, `model.history`.
    """

    history: int


def get_named_inputs(module_type: type[nn.Module]) -> dict[str, bool]:
    """Return the INPUT_NAMES that `forward` takes, each with whether it is required.

    Raises:
        UserError: `forward` takes no `x`, or requires another argument.
    """
    name = f"{module_type.__name__}.forward"
    parameters = list(inspect.signature(module_type.forward).parameters.values())[1:]
    if module_type.forward is nn.Module.forward or not parameters:
        raise UserError(f"{module_type.__name__} must define forward(self, x)")
    inputs = {}
    for parameter in parameters[1:]:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_required = parameter.default is parameter.empty and not is_variadic
        if parameter.name in INPUT_NAMES:
            inputs[parameter.name] = is_required
        elif is_required:
            raise UserError(
                f"{name} requires `{parameter.name}`, which is not an input. After x, it can take "
                f"{', '.join(INPUT_NAMES)}. Rename `{parameter.name}` or give it a default"
            )
    return inputs


class ModuleForecaster(Forecaster):
    """Scales the inputs and outputs of a plain module, and passes further inputs by name.

    Args:
        task: The dimensions of the problem.
        history: The number of input steps.
        network: The user's module.

    Attributes:
        adjacency: [N, N], by source and target. None unless `network` takes it and there is one.
    """

    adjacency: Tensor | None

    def __init__(self, task: Task, history: int, network: nn.Module) -> None:
        super().__init__(task, Lags(history))
        self.network, self._inputs = network, get_named_inputs(type(network))
        uses_graph = self._inputs.get("adjacency") or ("adjacency" in self._inputs and task.edges)
        self.register_buffer("adjacency", torch.eye(task.locations) if uses_graph else None)
        if any(isinstance(layer, LazyModuleMixin) for layer in network.modules()):
            self._initialise_lazy_layers()
        for layer in network.modules():
            _adapt_layer(layer)
        has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in network.modules())
        self.single_micro_batch = has_batch_norm or getattr(network, "single_micro_batch", False)
        input_count = task.locations * max(history, task.horizon)
        self.cpu_micro_batch_size = max(1, CPU_MICRO_BATCH_INPUTS // input_count)
        vars(self)["location_axes"] = getattr(network, "location_axes", {})  # a class variable
        self.register_state_dict_post_hook(_copy_state_tensors)

    @property
    def is_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    @property
    def uses_covariates(self) -> bool:
        return True

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        super().fit_buffers(training, cache)
        if self.adjacency is not None and training.graph:
            self.adjacency.copy_(torch.from_numpy(training.graph.to_adjacency()))

    def copy_parent_buffers(self, parent: Self, indices: Tensor, parent_indices: Tensor) -> None:
        parent_buffers = dict(parent.network.named_buffers())
        for name, buffer in self.network.named_buffers():
            if name in parent_buffers and parent_buffers[name].shape == buffer.shape:
                buffer.copy_(parent_buffers[name])

    def get_output_head(self) -> nn.Module | None:
        """Return the attribute `head`, or else the last linear layer."""
        if isinstance(head := getattr(self.network, "head", None), nn.Module):
            return head
        linear_layers = [x for x in self.network.modules() if isinstance(x, nn.Linear)]
        return linear_layers[-1] if linear_layers else None

    def get_muon_parameters(self) -> list[Tensor]:
        """Omit frozen and computed weights, and list a shared one once."""
        weights = dict.fromkeys(super().get_muon_parameters())
        return [w for w in weights if isinstance(w, nn.Parameter) and w.requires_grad]

    def forward(self, batch: Batch) -> Tensor:
        calendar = (x[:, : self.lags.recent] for x in (batch.slot, batch.weekday))
        parameters = [p for p in self.parameters() if p.requires_grad and self.training]
        zero = _ZeroOfParameters.apply(*parameters) if parameters else 0
        z_scores = self._call_network(self.scaler(batch.values), batch.observed, *calendar)
        return self.scaler.inverse_transform(z_scores.to(batch.values.dtype) + zero, self.targets)

    def _call_network(self, x: Tensor, mask: Tensor, slot: Tensor, weekday: Tensor) -> Tensor:
        """Pass copies, which the network may modify in place."""
        task, input_shape = self.task, list(x.shape)
        factories: dict[str, Callable[[], Tensor | None]] = {
            "mask": mask.clone,
            "time_of_day": lambda: slot.to(x.dtype) / task.slots_per_day,
            "day_of_week": lambda: weekday.clone(memory_format=torch.contiguous_format),
            "adjacency": lambda: None if self.adjacency is None else self.adjacency.clone(),
        }
        output = self.network(x, **{name: factories[name]() for name in self._inputs})
        expected = [input_shape[0], task.horizon, task.locations, len(task.targets)]
        if isinstance(output, Tensor) and list(output.shape) == expected:
            return output
        actual = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        has_all_channels = actual == [*expected[:3], task.channels]
        raise UserError(
            f"{type(self.network).__name__}.forward returned {actual} for x of shape "
            f"{input_shape}. It must return a tensor [batch, horizon, locations, targets] = "
            f"{expected}" + ". Select the targets with [..., task.targets]" * has_all_channels
        )

    def _initialise_lazy_layers(self) -> None:
        """Call the network once, and discard tensors that it caches, such as a normalised graph."""
        layers = [x for x in self.network.modules() if not isinstance(x, LazyModuleMixin)]
        attributes = [dict(vars(layer)) for layer in layers]
        x = torch.zeros(2, self.lags.recent, self.task.locations, self.task.channels)
        calendar = torch.zeros(x.shape[:2], dtype=torch.int64)
        self.network.eval()
        with torch.no_grad():
            self._call_network(x, x == 0, calendar, calendar)
        for layer, before in zip(layers, attributes, strict=True):
            vars(layer).clear()
            vars(layer).update(before)
        self.network.train()


class _ZeroOfParameters(torch.autograd.Function):
    """A zero that gives every parameter a gradient, as DDP and Muon require.

    Applied before the network, it is differentiated last. So all ranks reduce gradients after
    BatchNorm's collectives, whichever branches they took.
    """

    @staticmethod
    def forward(context: Any, *parameters: Tensor) -> Tensor:
        context.layouts = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        zero = torch.zeros_like(gradient)
        return tuple(zero.to(dtype).expand(shape) for shape, dtype in context.layouts)


def _adapt_layer(layer: nn.Module) -> None:
    """Let the layer be trained, copied and stored, without changing its forecasts."""
    for parameter in layer.parameters(recurse=False):  # stored optimiser state has its layout
        parameter.data = parameter.data.contiguous()
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        layer.sparse = False  # AdamW needs dense gradients
    if isinstance(layer, _BatchNorm):
        layer.register_forward_pre_hook(_use_running_statistics_for_one_value)
    if hasattr(layer, "weight_g") and isinstance(weight := vars(layer).get("weight"), Tensor):
        layer.weight = weight.detach()  # of nn.utils.weight_norm; deepcopy rejects a non-leaf


def _use_running_statistics_for_one_value(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """An epoch may end with one sample, of which BatchNorm has no variance. DDP pools samples."""
    x = inputs[0]
    if x.ndim > 1 and x.numel() == x.shape[1] and not torch.distributed.is_initialized():
        layer.training = False  # until the next batch


def _copy_state_tensors(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """safetensors rejects tensors that share memory, as tied weights do, or are not contiguous."""
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise UserError(
                f"{key} is not a dense tensor, so it cannot be stored. Store a dense one, or build "
                "it in __init__ and pass persistent=False to register_buffer"
            )
        state[key] = value.clone(memory_format=torch.contiguous_format)
