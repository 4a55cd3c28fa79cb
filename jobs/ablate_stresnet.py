"""ST-ResNet's ablation study: the config's model compared with the paper's variants.

L is the number of residual units, E means external factors, and BN means BatchNorm.
"""

from stforecast.cli.jobs import study_job

DEFAULTS = {"units": 12, "batch_norm": False, "convolutions": 2, "external": True, "fusion": True}
VARIANTS = {
    "L2-E": {"model": DEFAULTS | {"units": 2}},
    "L4-E": {"model": DEFAULTS | {"units": 4}},
    "L12-E": {"model": DEFAULTS},
    "L12-E-BN": {"model": DEFAULTS | {"batch_norm": True}},
    "L12-single-E": {"model": DEFAULTS | {"convolutions": 1}},
    "L12": {"model": DEFAULTS | {"external": False}},
    "L12-E-noFusion": {"model": DEFAULTS | {"fusion": False}},
}

if __name__ == "__main__":
    study_job(__doc__, "stresnet", {"variants": VARIANTS}, yields_to_config=False)
