"""A table for a paper as plain data. `--json` prints it, and docs/paper.md defines its keys."""

from typing import Any, TypedDict

METRIC_LABELS = {"mae": "MAE", "rmse": "RMSE", "mape": "MAPE"}


class Score(TypedDict):
    step: int
    metric: str
    mean: float | None
    std: float | None
    best: bool


class PaperRow(TypedDict):
    label: str
    model: str
    baseline: bool
    runs: list[str]  # those in the means; for a baseline, the run with which it was scored
    incomplete: str | None  # why the row is neither ranked nor tested
    parameters: int | None
    epochs: float | None
    seconds: float | None
    devices: list[str]
    scores: list[Score]
    p_value: float | None


class Significance(TypedDict):
    metric: str
    reference: str  # the label of the row with which `p_value` compares the others
    days: float
    blocks: int
    cosines: int
    pairs: list[dict[str, Any]]


class PaperTable(TypedDict):
    name: str
    study: str | None
    contest: str
    split: str
    target: list[str]
    horizon: int
    count: int | None
    simulated: bool
    settings: dict[str, Any]  # the data settings in which it differs from the other tables
    steps: list[int]
    rows: list[PaperRow]
    significance: Significance | None
    caption: str
    notes: list[str]
