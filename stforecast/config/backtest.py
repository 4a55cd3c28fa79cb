"""The `backtest` section of a config."""

from pydantic import PositiveInt

from stforecast.settings import Settings


class BacktestSettings(Settings):
    windows: PositiveInt | None = None  # default: as many as fit in `split.test`
    stride: PositiveInt | None = None  # in steps; default: the horizon
    refit_every: PositiveInt | None = None  # in windows; default: one model for all windows
