"""Tiny Chronos checkpoints with random weights, saved by the real library."""

import tempfile
from functools import cache

import torch

DIMENSIONS = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
DECILES = [n / 10 for n in range(1, 10)]


def write_checkpoint(directory, family="chronos-2", seed=0):
    """Save a checkpoint of `family`, chronos-2 or bolt, and return its directory as a string."""
    from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model
    from chronos.chronos_bolt import ChronosBoltModelForForecasting
    from transformers import T5Config

    shared = {"context_length": 256, "input_patch_size": 16, "input_patch_stride": 16}
    shared |= {"quantiles": DECILES, "use_reg_token": True}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if family == "bolt":
            config = T5Config(**DIMENSIONS, decoder_start_token_id=0)
            config.chronos_config = shared | {"prediction_length": 16}
            config.chronos_pipeline_class = "ChronosBoltPipeline"
            model = ChronosBoltModelForForecasting(config)
        else:
            config = Chronos2CoreConfig(**DIMENSIONS, initializer_factor=1.0)
            config.chronos_config = shared | {"output_patch_size": 16, "use_arcsinh": True}
            config.chronos_pipeline_class = "Chronos2Pipeline"
            model = Chronos2Model(config)
        for parameter in model.parameters():
            if parameter.ndim == 2:
                torch.nn.init.normal_(parameter, std=0.15)
    model.save_pretrained(directory)
    return str(directory)


@cache
def _create_shared_directory():
    directory = tempfile.TemporaryDirectory(prefix="stf-chronos-")
    write_checkpoint(directory.name)
    return directory


def get_small_chronos_fields():
    """Return the `model` keys with which tests of every kind avoid the hub."""
    return {"checkpoint": _create_shared_directory().name, "history": 32}
