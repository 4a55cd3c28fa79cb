"""The checks that any model must pass for its scores and its stored forecasts to be valid."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from stforecast.data.batches import Task
from stforecast.data.graph import Graph
from stforecast.data.grid import Grid
from stforecast.data.panel import Panel
from stforecast.data.timeline import Timeline
from stforecast.errors import UserError
from stforecast.models.base import Forecaster, ModelSettings
from stforecast.models.plugins.errors import describe_exception
from stforecast.models.quantiles import QUANTILE_LEVELS
from stforecast.runtime.device_slot import DeviceSlot
from stforecast.storage import open_store
from stforecast.storage.array_cache import ArrayCache

# In this order: `gradients` runs in training mode, which changes BatchNorm's statistics.
CHECK_NAMES = ("forecast", "determinism", "independence", "storage", "causality", "gradients")
TOLERANCE = 1e-4  # in standard deviations of the readings
SIMULATED_TRAINING_STEPS = 200  # hourly; the weekly baselines need 168
SIMULATED_HORIZON = 5  # differs from the other dimensions, so that a swapped axis is an error


class ModelContract:
    """Checks one model on one panel, on a CPU. It leaves torch's random state unchanged.

    Args:
        settings: Builds the model.
        panel: At least `training_steps` steps of readings.
        task: The dimensions of the problem.
        training_steps: The length of the span on which buffers are fitted.
    """

    def __init__(
        self, settings: ModelSettings, panel: Panel, task: Task, training_steps: int
    ) -> None:
        self._settings, self._panel, self._task = settings, panel, task
        self._training_steps = training_steps
        self._origins = np.linspace(0, training_steps - 1, 4).astype(int)

    def validate_model(self, check_names: Sequence[str] = CHECK_NAMES) -> None:
        """Raise UserError for the first check that fails, or an exception in the model's code."""
        with tempfile.TemporaryDirectory(prefix="stforecast-") as directory:
            self._cache = ArrayCache(open_store(directory))
            with self._isolate_check("construction"):
                model = self._build_fitted_model()
            for name in check_names:
                with self._isolate_check(name):
                    getattr(self, f"_check_{name}")(model)

    @contextmanager
    def _isolate_check(self, name: str) -> Iterator[None]:
        slot, subject = (
            DeviceSlot(None),
            f"model.kind: {self._settings.kind} fails the {name} check",
        )
        slot.seed_generators(int(name == "storage"))  # so that `storage` initialises differently
        try:
            with slot.lock_global_state():
                yield
        except UserError as error:
            raise UserError(f"{subject}. {str(error).removesuffix('.')}.") from error
        except Exception as error:
            task = self._task
            raise UserError(
                f"{subject}, with horizon={task.horizon}, locations={task.locations}, channels="
                f"{task.channels} and targets={task.targets}. {describe_exception(error)}."
            ) from error

    def _build_fitted_model(self) -> Forecaster:
        model = self._settings.build_model(self._task)
        if not isinstance(model, Forecaster):
            raise UserError(f"build_model must return a Forecaster, not {type(model).__name__}")
        training = self._panel.slice_before_step(self._training_steps)
        model.fit_buffers(training, self._cache)
        for name, parameter in model.named_parameters():
            if parameter.is_complex() and parameter.requires_grad:
                raise UserError(
                    f"The parameter {name} is complex, which the optimisers do not support. Keep "
                    "it real, with a last axis of 2, and use torch.view_as_complex in forward"
                )
            if parameter.requires_grad and not parameter.any():  # zeros would hide the inputs
                torch.nn.init.normal_(parameter, std=0.01)
        return model.eval()

    @torch.no_grad()
    def _predict(
        self, model: Forecaster, origins: np.ndarray, panel: Panel | None = None
    ) -> Tensor:
        batch = model.create_loader(panel or self._panel).load_inputs(origins)
        return model.eval()(batch)

    def _is_close(self, model: Forecaster, actual: Tensor, expected: Tensor) -> bool:
        errors = (actual - expected).movedim(3, -1) / model.scaler.std[model.targets]
        return bool((errors.abs() <= TOLERANCE).all())

    def _check_forecast(self, model: Forecaster) -> None:
        task, names = self._task, dict(model.named_parameters()).keys()
        for origins in (self._origins, self._origins[-1:]):
            forecast = self._predict(model, origins)
            expected = [len(origins), task.horizon, task.locations, len(task.targets)]
            expected += [len(QUANTILE_LEVELS)] * model.has_quantiles
            if list(forecast.shape) != expected:
                raise UserError(
                    f"forward returned {list(forecast.shape)}. It must return [batch, horizon, "
                    f"locations, targets{', quantiles' * model.has_quantiles}] = {expected}"
                )
            if not forecast.isfinite().all():
                raise UserError(
                    "Its forecast has NaN or infinity. A window of inputs may be constant or "
                    "wholly missing, so add an epsilon to each standard deviation or count"
                )
        if added := sorted(dict(model.named_parameters()).keys() - names):
            raise UserError(
                f"forward creates the parameter {added[0]}, which would not be trained. Create it "
                "in __init__, or use a lazy layer such as nn.LazyLinear"
            )

    def _check_determinism(self, model: Forecaster) -> None:
        if not self._is_close(model, *(self._predict(model, self._origins) for _ in range(2))):
            raise UserError(
                "In evaluation mode, two forecasts of the same inputs differ. Draw random numbers "
                "only if self.training, as in F.dropout(x, p, self.training), and keep no state "
                "between calls"
            )

    def _check_independence(self, model: Forecaster) -> None:
        """The other samples of a batch contain a sample's targets. Equal sizes round equally."""
        mixed = self._predict(model, self._origins)[2]
        repeated = self._predict(model, self._origins[[2, 2, 2, 2]])[2]
        if not self._is_close(model, mixed[None], repeated[None]):
            raise UserError(
                "A forecast depends on the other samples of its batch, which would leak its "
                "targets. Look for a reduction or a reshape across axis 0, or for a recurrent or "
                "attention layer without batch_first=True"
            )

    def _check_storage(self, model: Forecaster) -> None:
        state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
        loaded = self._settings.build_model(self._task)
        loaded.load_state_dict(state)
        loaded.load_shared_state(self._cache)
        forecasts = (self._predict(x, self._origins) for x in (copy.deepcopy(model), loaded))
        if not self._is_close(model, *forecasts):
            raise UserError(
                "Its state dict does not reproduce its forecast, so a stored model would be "
                "wrong. Keep layers in nn.ModuleList rather than in a list, and random or fitted "
                "tensors in nn.Parameter or register_buffer"
            )

    def _check_causality(self, model: Forecaster) -> None:
        panel, origins = self._panel, self._origins[-1:]
        values, observed = panel.values.copy(), panel.observed.copy()
        values[origins[0] + 1 :] *= 5
        observed[origins[0] + 1 :: 2] = False
        modified = self._predict(model, origins, replace(panel, values=values, observed=observed))
        if not self._is_close(model, modified, self._predict(model, origins)):
            raise UserError("A forecast depends on readings after its origin. See create_loader")

    def _check_gradients(self, model: Forecaster) -> None:
        if not model.is_trainable:
            return
        forecast = model.train()(model.create_loader(self._panel).load_inputs(self._origins))
        if forecast.requires_grad:
            forecast.backward(torch.randn_like(forecast))
        gradients = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
        if not any(gradient is not None and gradient.any() for gradient in gradients.values()):
            raise UserError(
                "No parameter has a gradient. Look for detach, no_grad or numpy in forward"
            )
        for name, gradient in gradients.items():
            if gradient is None:
                raise UserError(
                    f"The parameter {name} has no gradient, which DDP and Muon require. Use it in "
                    "forward, or remove it"
                )
            if not gradient.isfinite().all():
                raise UserError(
                    f"The gradient of {name} has NaN or infinity. A window of inputs may be "
                    "constant, so add an epsilon under each square root or logarithm"
                )


def check_on_simulated_data(
    settings: ModelSettings,
    horizon: int = SIMULATED_HORIZON,
    check_names: Sequence[str] = CHECK_NAMES,
) -> None:
    """Check a model on six locations with gaps, two channels and one target.

    One location has no reading and no edge. Raises UserError as `validate_model` does.
    """
    training_steps = max(SIMULATED_TRAINING_STEPS, settings.needs_history // timedelta(hours=1))
    random = np.random.default_rng(0)
    readings = random.uniform(10, 100, (training_steps + horizon, 6, 2)).astype(np.float32)
    readings[random.random(readings.shape) < 0.2] = np.nan
    readings[:, -1] = readings[20:70] = np.nan
    panel = Panel.from_readings(
        readings,
        timeline=Timeline(datetime(2024, 1, 1), timedelta(hours=1)),
        locations=tuple("abcdef"),
        channels=("speed", "flow"),
        graph=Graph.from_weights(6, np.arange(4), np.arange(1, 5), np.linspace(0.3, 0.9, 4)),
        grid=Grid(2, 3),
        simulated=True,
    )
    task = Task.from_panel(panel, (1,), horizon)
    ModelContract(settings, panel, task, training_steps).validate_model(check_names)
