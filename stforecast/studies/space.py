"""A search space: its validation, and sampling from it with Optuna."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stforecast.config import Config
from stforecast.config.study import Range
from stforecast.errors import ConfigError, UserError
from stforecast.settings import compute_hash, flatten_keys

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

Changes = dict[str, Any]
MAX_SAMPLES = 1000  # per trial; after that, the space is assumed to have no new and valid point
MAX_TPE_SAMPLES = 20  # the rest are random
MAX_VALIDATION_SAMPLES = 100  # per value


@dataclass(frozen=True)
class Observation:
    """An earlier trial, as input to the sampler."""

    changes: Changes
    has_ended: bool
    score: float | None  # its validation `study.metric`, if it finished
    curve: list[float]  # the same after each epoch


def find_space_errors(base: Config, validate_changes: Callable[[Changes], object]) -> list[str]:
    """Check that each listed value and each bound is valid with the base, or in some sample.

    Args:
        base: The config, with its `study.search`.
        validate_changes: Raises UserError for invalid overrides.

    Returns:
        The distinct error messages.
    """
    candidates = {
        key: values if isinstance(values, list) else [values.low, values.high]
        for key, values in base.study.search.items()
    }
    rng = random.Random(0)

    def find_errors(changes: Changes) -> list[str]:
        try:
            validate_changes(changes)
        except UserError as error:
            return error.messages if isinstance(error, ConfigError) else [str(error)]
        return []

    def has_valid_sample(key: str, value: Any) -> bool:
        return any(
            not find_errors({k: rng.choice(candidates[k]) for k in candidates} | {key: value})
            for _ in range(MAX_VALIDATION_SAMPLES)
        )

    messages = [
        f"study.search: {message}"
        for key, values in candidates.items()
        for value in values
        if (errors := find_errors({key: value})) and not has_valid_sample(key, value)
        for message in errors
    ]
    return list(dict.fromkeys(messages))


def is_in_space(changes: Changes, space: Mapping[str, Range | list[Any]]) -> bool:
    """Return whether `changes` has a listed value, or a number for a range, for each key."""
    return changes.keys() == space.keys() and all(
        changes[key] in values if isinstance(values, list) else type(changes[key]) in (int, float)
        for key, values in space.items()
    )


def iter_samples(base: Config, history: Iterable[Observation]) -> Iterator[Changes]:
    """Yield TPE's samples, and then random ones, in case those are all duplicates or invalid.

    They depend only on the seed and on `history`, so resuming a search does not change them.
    """
    import optuna
    from optuna.samplers import RandomSampler, TPESampler
    from optuna.trial import TrialState, create_trial

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = base.study.search
    distributions = {key: _create_distribution(base, key) for key in space}
    study = optuna.create_study(direction="minimize")
    for observation in history:
        # A failed trial counts as pruned, so that the sampler avoids its region.
        state = TrialState.PRUNED if observation.score is None else TrialState.COMPLETE
        trial = create_trial(
            state=state if observation.has_ended else TrialState.RUNNING,
            params={key: _encode_value(space[key], observation.changes[key]) for key in space},
            distributions=distributions,
            value=observation.score,
            intermediate_values=dict(enumerate(observation.curve, 1)),
        )
        study.add_trial(trial)
    seed = int(compute_hash(base.training.seed, len(study.get_trials(deepcopy=False)))[:8], 16)
    tpe_sampler, random_sampler = TPESampler(seed=seed), RandomSampler(seed)
    for index in range(MAX_SAMPLES):
        study.sampler = tpe_sampler if index < MAX_TPE_SAMPLES else random_sampler
        parameters = study.ask(distributions).params
        yield {key: _decode_parameter(space[key], parameters[key]) for key in space}


def _create_distribution(base: Config, key: str) -> "BaseDistribution":
    """Sample a list by index, so that its values may have any type."""
    from optuna import distributions

    if isinstance(values := base.study.search[key], list):
        return distributions.CategoricalDistribution(range(len(values)))
    bounds = (_coerce_value(base, key, bound) for bound in (values.low, values.high))
    if values.step or all(isinstance(bound, int) for bound in bounds):
        low, high = int(values.low), int(values.high)
        return distributions.IntDistribution(low, high, values.log, values.step or 1)
    return distributions.FloatDistribution(values.low, values.high, values.log)


def _coerce_value(base: Config, key: str, value: float) -> Any:
    """Convert `value` to the type of the setting `key`, unless it is invalid with the base."""
    try:
        return flatten_keys(base.with_changes({key: value}).model_dump())[key]
    except ConfigError:
        return value


def _encode_value(values: Range | list[Any], value: Any) -> Any:
    return values.index(value) if isinstance(values, list) else value


def _decode_parameter(values: Range | list[Any], parameter: Any) -> Any:
    if isinstance(values, list):
        return values[parameter]
    if isinstance(parameter, int):
        return parameter
    scale = min(values.high - values.low, parameter if values.log else math.inf)
    rounded = round(parameter, 3 - math.ceil(math.log10(scale)))  # three significant digits
    return min(max(rounded, values.low), values.high)
