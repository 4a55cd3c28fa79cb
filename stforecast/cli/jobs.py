"""Entry points for the scripts in jobs/, under either `python` or `ray job submit --`."""

import logging
from collections.abc import Callable
from typing import Any

from stforecast.cli import commands
from stforecast.cli.arguments import (
    ConfigArguments,
    DryRunOption,
    JsonOption,
    create_app,
    split_config_arguments,
)
from stforecast.cli.printing import Result
from stforecast.errors import UserError

logger = logging.getLogger(__name__)


def command_job(command: Callable[..., None]) -> None:
    """Run one command with the arguments in `sys.argv`.

    Args:
        command: A function of `stforecast.cli.commands`, such as `train`.

    Raises:
        SystemExit: Always, with the command's exit code.
    """
    app = create_app()
    app.command()(command)
    app()


def study_job(
    help_text: str, model_kind: str, study_fields: dict[str, Any], *, yields_to_config: bool
) -> None:
    """Run a predefined study on the config and overrides in `sys.argv`.

    Args:
        help_text: The description that `--help` prints.
        model_kind: The default `model.kind`. A config with another kind is rejected.
        study_fields: Settings of the `study` section: `variants`, `sweep` or `search`. The seeds
            come from the config.
        yields_to_config: If the config defines a study, run that instead of `study_fields`.

    Raises:
        SystemExit: Always: with 0 on success, 1 if a run failed, and 2 after a `UserError`.
    """
    app = create_app()

    def run_study(arguments: list[str] | None, dry_run: bool) -> Result:
        from stforecast import api
        from stforecast.config import load_config
        from stforecast.config.study import StudySettings

        source, overrides = split_config_arguments(arguments)
        config = load_config(source, overrides, model_kind)
        if config.model.kind != model_kind:
            raise UserError(
                f"model.kind: this job studies {model_kind}, not {config.model.kind}. "
                "Change it, or use `stforecast study`."
            )
        if yields_to_config and not config.study.is_empty:
            return api.study(source, *overrides, f"model.kind={model_kind}", dry_run=dry_run)
        if not config.study.is_empty:
            logger.warning(
                "This job has its own variants; `stforecast study` runs those of the config"
            )
        study = StudySettings(seeds=config.study.seeds, metric=config.study.metric, **study_fields)
        return api.study(dict(config, study=study), dry_run=dry_run)

    @app.command(help=help_text)
    def run_job(
        arguments: ConfigArguments = None,
        as_json: JsonOption = False,
        dry_run: DryRunOption = False,
    ) -> None:
        commands.run_and_print_study(lambda: run_study(arguments, dry_run), as_json, dry_run)

    app()
