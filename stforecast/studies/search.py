"""A search's trials. They are stored as they are sampled, so that the search can be resumed."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Literal

from pydantic import BaseModel, Field

from stforecast.config import Config
from stforecast.errors import ConfigError, CorruptFileError, UserError
from stforecast.runs.executor import RunOutcome, TrialRequest
from stforecast.runs.record import (
    has_results,
    read_status,
    read_validation_curve,
    record_failure,
    write_run_record,
)
from stforecast.runs.run import PreparedData, Run
from stforecast.settings import compute_hash
from stforecast.storage import Store
from stforecast.storage.array_cache import ArrayCache
from stforecast.storage.formats import JsonFormat, StoredMetadata
from stforecast.storage.tables import SCORED_STATUSES
from stforecast.studies.space import (
    Changes,
    Observation,
    find_space_errors,
    is_in_space,
    iter_samples,
)
from stforecast.studies.summary import read_validation_error
from stforecast.studies.variants import Variant, format_changes

FIRST_RUNG_DIVISOR = 5  # by default the first rung is at a fifth of the base's epochs

FinalStatus = Literal["stopped", "failed"] | None  # of an unscored trial that is not retried


class TrialRecord(BaseModel, populate_by_name=True):
    changes: Changes
    final_status: FinalStatus = Field(alias="verdict")


class SearchState(StoredMetadata, frozen=True):
    trials: list[TrialRecord]


SEARCH_FORMAT = JsonFormat(version=1, remedy="Delete it.", metadata_type=SearchState)


@dataclass
class Trial:
    variant: Variant
    run: Run
    status: Literal["pending", "finished", "diverged", "stopped", "failed"] = "pending"
    final_status: FinalStatus = None
    score: float | None = None  # the validation `study.metric`, if it finished
    curve: list[float] = field(default_factory=list)  # the same after each epoch


class Search:
    """The SearchDriver of `study.search`. All trials use the base's seed.

    Args:
        config: The base config, with its `study` section.
        dataset: The data of all trials.
        store: The output.
        protected_ids: The ids of the study's own runs, which are never stopped early.

    Raises:
        ConfigError: The space has a value that no trial can use.
    """

    reduction_factor = 3  # at each rung the best third continues, for three times as many epochs

    def __init__(
        self, config: Config, dataset: PreparedData, store: Store, protected_ids: Set[str]
    ) -> None:
        self._dataset, self._store, self._protected_ids = dataset, store, protected_ids
        self.base_run, self._settings = dataset.create_run(config, config.name), config.study
        if errors := find_space_errors(config, lambda changes: self._create_run(changes, "")):
            raise ConfigError(errors)
        default_rung = math.ceil(self._count_max_epochs(self.base_run) / FIRST_RUNG_DIVISOR)
        self.first_rung = config.study.min_epochs or default_rung
        self.key = self._compute_key()
        self.trials: list[Trial] = []
        self._state_key = f"searches/{self.key}.json"
        self._excess_records: list[TrialRecord] = []  # stored trials beyond study.trials

    def load_state(self) -> None:
        """Load the trials that earlier jobs stored."""
        if (content := self._store.read(self._state_key)) is None:
            return
        url = self._store.get_url(self._state_key)
        records = SEARCH_FORMAT.parse_metadata(content, url).trials
        # A stored `model.kind` must not import a module that the config does not name.
        if not all(is_in_space(record.changes, self._settings.search) for record in records):
            raise CorruptFileError(
                url, f"{url} has a trial outside study.search. {SEARCH_FORMAT.remedy}"
            )
        self._excess_records = records[self._settings.trials :]
        for record in records[: self._settings.trials]:
            trial = self._create_trial(record.changes)
            if trial.run.id not in self._protected_ids:
                trial.final_status = record.final_status
            self._refresh_trial(trial)
            self.trials.append(trial)

    def iter_pending_trials(self) -> Iterator[Trial]:
        """Yield interrupted trials, and then new ones, each sampled on demand."""
        for index in count():
            if index == len(self.trials) and not self._add_trial():
                return
            if self.trials[index].status == "pending":
                yield self.trials[index]

    def iter_trial_requests(self) -> Iterator[TrialRequest]:
        for trial in self.iter_pending_trials():
            run, variant = trial.run, trial.variant
            run.config.model.warm_cache(self._dataset.panel, ArrayCache(self._store))
            yield TrialRequest(run, variant.name, variant.changes, self.get_rungs(run))

    def count_remaining_trials(self) -> int:
        return self._settings.trials - sum(trial.status != "pending" for trial in self.trials)

    def get_trial_names(self) -> dict[str, str]:
        """Return the names of the trials so far, by run id."""
        return {trial.run.id: trial.variant.name for trial in self.trials}

    def get_rungs(self, run: Run) -> list[int]:
        """Return the epochs after which `run` may be stopped."""
        limit = 0 if run.id in self._protected_ids else self._count_max_epochs(run)
        rungs = (self.first_rung * self.reduction_factor**k for k in count())
        return list(takewhile(lambda rung: rung < limit, rungs))

    def get_rung_errors(self) -> dict[str, dict[int, float]]:
        return {
            t.run.id: {r: min(t.curve[:r]) for r in self.get_rungs(t.run) if r <= len(t.curve)}
            for t in self.trials
        }

    def record_outcome(self, outcome: RunOutcome) -> None:
        trial = next(trial for trial in self.trials if trial.run.id == outcome.run.id)
        if outcome.status == "stopped":
            write_run_record(self._store, outcome.run, "stopped")
            trial.final_status = "stopped"
        elif outcome.error:
            record_failure(self._store, outcome.run, outcome.error)
            trial.status = "failed"  # the next job retries it, unless it diverged
            trial.final_status = "failed" if outcome.status == "diverged" else None
        self._refresh_trial(trial)
        self._save_state()

    def get_best_trial(self) -> Trial | None:
        """Return the finished trial with the lowest validation `study.metric`."""
        finished = [trial for trial in self.trials if trial.status == "finished"]
        return min(finished, key=lambda trial: trial.score or 0.0, default=None)

    def _compute_key(self) -> str:
        """Hash only non-default settings, so that adding a setting changes no key."""
        settings = self._settings.dump_non_defaults()
        space, metric = settings["search"], settings.get("metric")
        training = self.base_run.config.training
        # A trial of another model kind inherits only the explicit training settings.
        explicit_keys = sorted(training.model_fields_set) if "model.kind" in space else []
        parts = [self.base_run.id, space, explicit_keys, self.first_rung]
        return compute_hash(*parts, metric) if metric else compute_hash(*parts)

    def _add_trial(self) -> bool:
        """Sample a trial. Return False if there are enough, or no new and valid one is found."""
        if len(self.trials) >= self._settings.trials:
            return False
        history = [
            Observation(t.variant.changes, t.status != "pending", t.score, t.curve)
            for t in self.trials
        ]
        sampled, run_ids = [o.changes for o in history], {t.run.id for t in self.trials}
        for changes in iter_samples(self.base_run.config, history):
            if changes in sampled:
                continue
            try:
                trial = self._create_trial(changes)
            except UserError:  # such as a width that its heads do not divide
                continue
            if trial.run.id not in run_ids:
                self._refresh_trial(trial)
                self.trials.append(trial)
                self._save_state()
                return True
        return False

    def _create_trial(self, changes: Changes) -> Trial:
        label = f"trial {len(self.trials) + 1}"
        variant = Variant(f"{label}: {format_changes(changes)}", "search", changes)
        return Trial(variant, self._create_run(changes, label))

    def _refresh_trial(self, trial: Trial) -> None:
        """Update the status, the score and the curve from the tables."""
        store, run, metric = self._store, trial.run, self._settings.metric
        stored_status = read_status(store, run)
        if stored_status not in SCORED_STATUSES or not has_results(store, run):
            trial.status = trial.final_status or trial.status
        elif stored_status == "diverged":
            trial.status = "diverged"
        else:
            trial.status, trial.score = "finished", read_validation_error(store, run, metric)
        if trial.status in ("finished", "diverged", "stopped"):
            trial.curve = read_validation_curve(store, run.id, metric)

    def _save_state(self) -> None:
        records = [
            TrialRecord(changes=trial.variant.changes, final_status=trial.final_status)
            for trial in self.trials
        ]
        state = SearchState(trials=records + self._excess_records)
        self._store.write(self._state_key, SEARCH_FORMAT.serialise_metadata(state))

    def _create_run(self, changes: Changes, label: str) -> Run:
        return self._dataset.create_run(self.base_run.config.with_changes(changes), label)

    def _count_max_epochs(self, run: Run) -> int:
        settings = run.config.training
        if not settings.max_steps:
            return settings.epochs
        return settings.count_max_epochs(len(run.split_panel(self._dataset.panel)[0].origins))
