"""Simulated traffic for examples and tests. Scores on it do not transfer to real traffic."""

import math
from datetime import datetime, timedelta

import numpy as np

from stforecast.data.graph import Graph
from stforecast.data.grid import Grid
from stforecast.data.panel import Panel
from stforecast.data.timeline import Timeline
from stforecast.errors import UserError
from stforecast.ingest.settings import CitySettings

TIMELINE = Timeline(start=datetime(2024, 3, 4), interval=timedelta(minutes=30))  # a Monday


def simulate_city(settings: CitySettings, end: datetime | None = None) -> Panel:
    """Simulate vehicle counts with rush hours, weekends, spreading congestion and gaps.

    Args:
        settings: The size and the seed.
        end: The time of the last step to return; by default, all steps are returned.

    Raises:
        UserError: `end` is outside the simulated days.
    """
    rng = np.random.default_rng(settings.seed)
    side_length = math.ceil(settings.sensors**0.5)
    grid = Grid(side_length, side_length) if settings.grid else None
    locations = (
        grid.list_cell_ids() if grid else tuple(f"sim-{index}" for index in range(settings.sensors))
    )
    shape = (settings.days * TIMELINE.slots_per_day, len(locations))
    graph = grid.build_graph() if grid else _build_street_graph(settings.sensors, rng)
    flow = rng.poisson(
        _simulate_demand(shape, rng) * (1 - 0.7 * _simulate_congestion(shape, graph, rng))
    )
    panel = Panel.from_readings(
        np.where(_simulate_availability(shape, rng), flow, np.nan).astype(np.float32)[..., None],
        timeline=TIMELINE,
        locations=locations,
        channels=("flow",),
        graph=graph,
        grid=grid,
        simulated=True,
    )
    step_count = (
        (end.replace(tzinfo=None) - TIMELINE.start) // TIMELINE.interval + 1 if end else len(panel)
    )
    if not 0 < step_count <= len(panel):
        raise UserError(
            f"origin: the simulated city has {settings.days} days from {TIMELINE.start}."
        )
    return panel.slice_before_step(step_count)


def _build_street_graph(sensor_count: int, rng: np.random.Generator) -> Graph:
    """Connect neighbours on a square grid in both directions."""
    side_length, nodes = math.ceil(sensor_count**0.5), np.arange(sensor_count)
    west, north = nodes[:-1][nodes[1:] % side_length > 0], nodes[:-side_length]
    sources, targets = np.r_[west, north], np.r_[west + 1, north + side_length]
    weights = np.tile(rng.uniform(0.2, 0.8, len(sources)), 2)
    return Graph.from_weights(
        sensor_count, np.r_[sources, targets], np.r_[targets, sources], weights
    )


def _simulate_demand(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    step_count, sensor_count = shape
    weekday, slot = TIMELINE.get_calendar(np.arange(step_count))

    def compute_peak(hour: float, width_hours: float) -> np.ndarray:
        return np.exp(
            -0.5 * ((24 * slot[:, None] / TIMELINE.slots_per_day - hour) / width_hours) ** 2
        )

    morning_share = rng.uniform(0.2, 0.8, sensor_count)  # of the rush-hour traffic
    rush_profile = morning_share * compute_peak(8, 1.2) + (1 - morning_share) * compute_peak(
        17.5, 1.6
    )
    profile = np.where(
        weekday[:, None] < 5, 0.5 * compute_peak(13, 4.5) + rush_profile, 0.6 * compute_peak(14, 4)
    )
    day_count = step_count // TIMELINE.slots_per_day
    daily_factors = rng.lognormal(0, 0.15, (day_count, sensor_count)).repeat(
        TIMELINE.slots_per_day, axis=0
    )
    return rng.uniform(200, 800, sensor_count) * (0.08 + profile * daily_factors)


def _simulate_congestion(
    shape: tuple[int, int], graph: Graph, rng: np.random.Generator
) -> np.ndarray:
    """Return levels from 0 to 1. An incident blocks a street, spreads to neighbours and decays."""
    congestion = (rng.random(shape) < 0.01).astype(float)
    normalised_weights = graph.weights / np.bincount(graph.sources, graph.weights)[graph.sources]
    for step in range(1, len(congestion)):
        neighbour_congestion = np.bincount(
            graph.sources, normalised_weights * congestion[step - 1, graph.targets]
        )
        congestion[step] = (
            congestion[step] + 0.55 * congestion[step - 1] + 0.35 * neighbour_congestion
        ).clip(max=1)
    return congestion


def _simulate_availability(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Return a mask with single missing readings and occasional outages of several hours."""
    is_available = rng.random(shape) > 0.01
    for step, sensor in np.argwhere(rng.random(shape) < 0.001):
        is_available[step : step + rng.integers(4, 24), sensor] = False
    return is_available
