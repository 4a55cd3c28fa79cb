"""A pretrained network of chronos-forecasting. No other module imports that library."""

import copy
import hashlib
import json
import threading
import warnings
from collections import OrderedDict
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from stforecast.errors import UserError
from stforecast.extras import require_extra
from stforecast.models.chronos.checkpoint import CONFIG_FILE, WEIGHTS_FILE
from stforecast.models.quantiles import QUANTILE_LEVELS, resample_quantiles
from stforecast.storage.array_cache import Arrays

with require_extra("chronos", "model.kind: chronos"):
    from chronos import Chronos2Model, Chronos2Pipeline, ChronosBoltPipeline
    from chronos.chronos2 import Chronos2CoreConfig
    from chronos.chronos_bolt import ChronosBoltModelForForecasting
    from transformers import T5Config
    from transformers.initialization import no_init_weights

MAX_CACHED_VALUES = 2**27
TIED_NAME = ".embed_tokens."  # Bolt's copies of `shared`, which a checkpoint omits
# The classes of the config, the model and the pipeline. A file can select only among these.
ARCHITECTURES = {
    "Chronos2Model": (Chronos2CoreConfig, Chronos2Model, Chronos2Pipeline),
    "ChronosBoltModelForForecasting": (
        T5Config,
        ChronosBoltModelForForecasting,
        ChronosBoltPipeline,
    ),
}
# The keys of config.json that are read. With others, transformers could download and run code.
CONFIG_KEYS = {
    *("chronos_config", "d_model", "d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads"),
    *("feed_forward_proj", "layer_norm_epsilon", "rope_theta", "vocab_size", "pad_token_id"),
    *("relative_attention_num_buckets", "relative_attention_max_distance"),
    "decoder_start_token_id",
}


class PretrainedNetwork:
    """Frozen weights, and their recent forecasts. All models of a process share an instance.

    Args:
        files: The bytes of a checkpoint's files, by name.

    Raises:
        UserError: They are not a checkpoint of one of ARCHITECTURES.
    """

    def __init__(self, files: Arrays) -> None:
        try:
            pipeline = _build_pipeline(files)
        except Exception as error:  # the libraries report an invalid config in many ways
            raise UserError(
                "model.checkpoint is not an intact checkpoint of Chronos-2 or Chronos-Bolt "
                f"({' '.join(str(error).split())[:200]}). Use one such as amazon/chronos-2."
            ) from error
        self.parameter_count = sum(
            x.numel() for name, x in pipeline.model.named_parameters() if TIED_NAME not in name
        )
        self._pipelines = {torch.device("cpu"): pipeline}
        self._forecasts: OrderedDict[tuple, Tensor] = OrderedDict()
        self._cached_count, self._lock = 0, threading.Lock()

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def predict_quantiles(self, context: Tensor, horizon: int, joint: bool) -> Tensor:
        """Return [series, horizon, G] at QUANTILE_LEVELS, in ascending order.

        Forecasts are cached by content, because a job scores, calibrates and gates on the same
        readings with several loaders and bundles.

        Args:
            context: [series, steps] float32, with NaN for a missing reading.
            horizon: The number of steps to forecast.
            joint: Whether the series attend to each other, which only Chronos-2 can do.
        """
        digest = hashlib.sha256(context.cpu().contiguous().numpy().data).digest()
        precision = torch.is_autocast_enabled(context.device.type)
        key = digest, len(context), horizon, joint, context.device, precision
        with self._lock:
            if (forecast := self._forecasts.get(key)) is None:
                forecast = self._forecasts[key] = self._run_pipeline(context, horizon, joint)
                self._cached_count += forecast.numel()
            while self._cached_count > MAX_CACHED_VALUES:
                self._cached_count -= self._forecasts.popitem(last=False)[1].numel()
        return forecast.to(context.device)

    def _run_pipeline(self, context: Tensor, horizon: int, joint: bool) -> Tensor:
        pipeline = self._get_pipeline(context.device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "We recommend keeping prediction length")
            if isinstance(pipeline, Chronos2Pipeline):
                parts = pipeline.predict(context.cpu()[:, None], horizon, cross_learning=joint)
                quantiles = torch.cat(parts)
            else:
                quantiles = pipeline.predict(context, horizon)
        ordered = quantiles.transpose(0, 1).sort(0).values  # the networks' quantiles may cross
        return resample_quantiles(ordered, pipeline.quantiles, QUANTILE_LEVELS).permute(1, 2, 0)

    def _get_pipeline(self, device: torch.device) -> Any:
        if device not in self._pipelines:
            pipeline = self._pipelines[torch.device("cpu")]
            self._pipelines[device] = type(pipeline)(copy.deepcopy(pipeline.model).to(device))
        return self._pipelines[device]


def _build_pipeline(files: Arrays) -> Any:
    config = json.loads(files[CONFIG_FILE].tobytes())
    (architecture,) = config.get("architectures") or [None]
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture is {architecture}")
    config_type, model_type, pipeline_type = ARCHITECTURES[architecture]
    weights = safetensors.torch.load(files[WEIGHTS_FILE].tobytes())
    with no_init_weights():
        model = model_type(config_type(**{k: config[k] for k in CONFIG_KEYS & config.keys()}))
    tied = {key: weights["shared.weight"] for key in model.state_dict() if TIED_NAME in key}
    model.load_state_dict(weights | tied)
    return pipeline_type(model.eval())
