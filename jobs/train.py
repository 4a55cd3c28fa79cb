"""One run, scored beside the naive baselines: `stforecast train` as a job."""

from stforecast.cli.jobs import train_job

if __name__ == "__main__":
    train_job()
