"""Compare models under a data set's published protocol: `stforecast benchmark` as a job script."""

from stforecast.cli import commands
from stforecast.cli.jobs import command_job

if __name__ == "__main__":
    command_job(commands.benchmark)
