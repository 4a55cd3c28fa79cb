"""Print a run's test MAE overall, and at the locations without a day copied from an earlier week.

    python benchmarks/without_copies.py CONFIG [key=value ...]

It trains the run, unless that is finished. Copied days reduce the error of any model that reads
earlier weeks.
"""

import sys

import numpy as np

import stforecast


def main() -> None:
    result = stforecast.train(*sys.argv[1:])
    errors = stforecast.results(result["output"], "locations", run=result["run"]).to_pandas()
    quality = stforecast.results(
        result["output"], "quality", snapshot=result["snapshot"]
    ).to_pandas()
    uncopied = errors[~errors.location.isin(quality.location[quality.copied_days > 0])]
    print(f"Test MAE {result['test']['mae']:.3f}")
    mae = np.average(uncopied.mae, weights=uncopied["count"])
    print(f"At the {uncopied.location.nunique()} locations without copies: {mae:.3f}")


if __name__ == "__main__":
    main()
