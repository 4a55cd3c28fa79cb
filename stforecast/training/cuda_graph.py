"""CUDA graphs of whole training steps, whose kernels are so short that launching them dominates."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stforecast.runtime.process import Runtime

MAX_QUEUED_STEPS = 4  # so that a device-wide synchronisation by another run is short


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]


class CudaGraphRunner:
    """For each shape of its inputs, calls `step` once, then captures it, and then replays it.

    The first call compiles, and lets the libraries and the optimiser allocate their memory.

    Args:
        step: Must not synchronise the device. All that it reads or updates must keep its address.
        runtime: Of a single worker on a GPU.
    """

    def __init__(self, step: Callable[..., None], runtime: Runtime) -> None:
        self._step, self._runtime = step, runtime
        self._stream = (runtime.slot and runtime.slot.stream) or torch.cuda.Stream()
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._captured: dict[tuple[torch.Size, ...], _CapturedStep | None] = {}

    def run_steps(self, steps: Iterable[Sequence[Tensor]]) -> None:
        """Run `step` with each tuple of inputs, and wait for the last."""
        self._stream.wait_stream(torch.cuda.current_stream())
        queued: deque[torch.cuda.Event] = deque()
        with torch.cuda.stream(self._stream):
            for inputs in steps:
                self._launch_step(inputs)
                queued.append(self._stream.record_event(torch.cuda.Event(blocking=True)))
                if len(queued) > MAX_QUEUED_STEPS:
                    queued.popleft().synchronize()
        self._stream.synchronize()

    def close(self) -> None:
        """Destroy the graphs now. The garbage collector might do so during another capture."""
        with self._runtime.lock_global_state():
            self._captured.clear()

    def _launch_step(self, inputs: Sequence[Tensor]) -> None:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captured:
            self._captured[shapes] = None
            with self._runtime.lock_global_state():
                self._step(*inputs)
            return
        captured = self._captured[shapes] = self._captured[shapes] or self._capture_step(inputs)
        torch._foreach_copy_(captured.inputs, list(inputs))
        captured.graph.replay()

    def _capture_step(self, inputs: Sequence[Tensor]) -> _CapturedStep:
        with self._runtime.lock_global_state():
            captured = _CapturedStep(torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs])
            # In the mode thread_local, other threads may use the device meanwhile.
            with torch.cuda.graph(captured.graph, self._memory_pool, self._stream, "thread_local"):
                self._step(*captured.inputs)
        return captured
