"""DSTGCN's hyperparameter study: the patent's four factors, one at a time.

A config with its own study.variants, study.sweep or study.search runs that instead.
"""

from stforecast.cli.jobs import study_job

SWEEP = {
    "model.width": [16, 32, 64, 128],
    "model.layers": [1, 2, 3],
    "model.activation": ["relu", "gelu", "tanh", "sigmoid"],
    "model.similarity": ["cosine", "pearson", "euclidean"],
}

if __name__ == "__main__":
    study_job(__doc__, "dstgcn", {"sweep": SWEEP}, yields_to_config=True)
