"""A study: the execution of its runs, and its tables."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from stforecast.config import Config
from stforecast.errors import StorageError
from stforecast.runs.dispatch import dispatch_runs_by_dataset
from stforecast.runs.executor import Executor, ExecutorFactory
from stforecast.runs.record import is_finished, read_status
from stforecast.runs.run import PreparedData, Run
from stforecast.settings import compute_hash
from stforecast.storage import Store
from stforecast.storage.tables import EXCLUDED_STATUSES, Row, StudyId, get_table_key, write_rows
from stforecast.studies.planning import PlannedVariant
from stforecast.studies.references import find_references
from stforecast.studies.search import Search
from stforecast.studies.summary import read_scores, summarise_scores

logger = logging.getLogger(__name__)


class _VariantOutcome(NamedTuple):
    planned: PlannedVariant
    statuses: Mapping[int, str | None]  # by seed


class Study:
    """Every variant with every seed, and the search if there is one.

    Args:
        config: The base config, with its `study` section.
        variants: The base first.
        store: The output.

    Attributes:
        key: The partition key of its tables. It hashes the runs, so that no study overwrites a
            different one. It ends in `_rmse` if that is `study.metric`, which no column stores.
        id: The value of the `study` column.
    """

    def __init__(self, config: Config, variants: list[PlannedVariant], store: Store) -> None:
        self._config, self._variants, self._store = config, variants, store
        self._base_dataset = variants[0].dataset
        design: list[Any] = [(p.variant.name, run.id) for p in variants for run in p.seeded_runs]
        self.search = None
        if config.study.search:
            run_ids = {run.id for planned in variants for run in planned.runs.values()}
            self.search = Search(config, self._base_dataset, store, run_ids)
            design += [self.search.key, config.study.trials]
        if metric := config.study.dump_non_defaults().get("metric"):
            self.key = f"{compute_hash(config.name, design, metric)}_{metric}"
        else:
            self.key = compute_hash(config.name, design)
        self.id = str(StudyId(config.name, self.key[:8]))
        self._references = find_references(variants)

    def describe_plan(self) -> dict[str, Any]:
        """Return the runs and the search space, with their progress. Write nothing."""
        finished: dict[str, bool] = {}
        try:
            distinct = {run.id: run for p in self._variants for run in p.runs.values()}
            finished = {run.id: is_finished(self._store, run) for run in distinct.values()}
            if self.search:
                self.search.load_state()
        except StorageError as error:
            logger.warning(f"Cannot determine which runs are finished. {error}")
        runs = [
            row
            | {"changes": json.loads(planned.variant.serialise_changes())}
            | {"references": self._references[row["variant"]], "finished": finished.get(row["run"])}
            for planned in self._variants
            for row in self._create_run_rows(planned)
        ]
        is_simulated = any(planned.dataset.panel.simulated for planned in self._variants)
        plan = {"study": self.id, "simulated": is_simulated, "runs": runs}
        if not self.search:
            return plan
        settings = self._config.study
        search = {
            "space": settings.model_dump(exclude_defaults=True)["search"],
            "trials": settings.trials,
            "done": settings.trials - self.search.count_remaining_trials(),
            "min_epochs": self.search.first_rung,
        }
        return plan | {"search": search}

    def record_start(self) -> None:
        """List the planned runs, so that a study that is in progress or was killed is found.

        Call it once resources are allocated, so that a study that cannot start is not listed.
        """
        if not self._store.exists(get_table_key("study_runs", self.key)):
            self._write_run_rows(self._variants)

    def get_variant_config(self, name: str) -> Config:
        """Return the config of the variant or search trial `name`, with the first seed."""
        trials = self.search.trials if self.search else []
        variants = [p.variant for p in self._variants] + [trial.variant for trial in trials]
        return self._config.with_changes(next(v.changes for v in variants if v.name == name))

    def execute_variants(self, open_executor: ExecutorFactory) -> None:
        """Execute the variants and the search's best trial with every seed, and write the tables.

        The search, if there is one, must have ended.
        """
        variants, trials = list(self._variants), self.search.trials if self.search else []
        if best := self.search and self.search.get_best_trial():
            variants.append(PlannedVariant.create(self._config, best.variant, self._base_dataset))
        runs_by_dataset: dict[PreparedData, list[Run]] = defaultdict(list)
        for planned in variants:
            runs_by_dataset[planned.dataset] += planned.runs.values()

        @contextmanager
        def open_and_record_start(runs: Sequence[Run]) -> Iterator[Executor]:
            with open_executor(runs) as executor:
                self.record_start()
                yield executor

        failures = dispatch_runs_by_dataset(runs_by_dataset, self._store, open_and_record_start)

        def get_status(run: Run) -> str | None:
            return "failed" if run.id in failures else read_status(self._store, run)

        outcomes = [
            _VariantOutcome(planned, {seed: get_status(run) for seed, run in planned.runs.items()})
            for planned in variants
        ]
        outcomes += [
            _VariantOutcome(
                PlannedVariant(trial.variant, self._base_dataset, [trial.run]),
                {self._config.training.seed: trial.status},
            )
            for trial in trials
            if trial is not best
        ]
        self._write_run_rows([outcome.planned for outcome in outcomes])
        write_rows(self._store, "studies", self.key, self._summarise_variants(outcomes))

    def _summarise_variants(self, outcomes: list[_VariantOutcome]) -> list[Row]:
        rows, scores = [], {}
        for planned, statuses in outcomes:
            variant, dataset = planned.variant, planned.dataset
            finished = {s: run for s, run in planned.runs.items() if statuses[s] == "finished"}
            scores[variant.name] = read_scores(self._store, finished, dataset)
            fields: Row = {
                "study": self.id,
                "variant": variant.name,
                "kind": variant.kind,
                "changes": variant.serialise_changes(),
                "simulated": dataset.panel.simulated,
            }
            for status in (*EXCLUDED_STATUSES, "stopped"):
                fields[status] = list(statuses.values()).count(status)
            is_trial = variant.kind == "search"
            references = self._references[
                self._config.study.base_name if is_trial else variant.name
            ]
            reference_scores = {split: scores[name] for split, name in references.items()}
            rows += [
                fields | summary | {"reference": references[summary["split"]]}
                for summary in summarise_scores(scores[variant.name], reference_scores)
            ]
        return rows

    def _write_run_rows(self, variants: list[PlannedVariant]) -> None:
        timestamp = {"updated": datetime.now(UTC)}
        rows = (row | timestamp for planned in variants for row in self._create_run_rows(planned))
        write_rows(self._store, "study_runs", self.key, rows)

    def _create_run_rows(self, planned: PlannedVariant) -> list[Row]:
        return [
            {"study": self.id, "variant": planned.variant.name, "seed": seed, "run": run.id}
            for seed, run in planned.runs.items()
        ]
