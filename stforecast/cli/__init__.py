"""The command line: `stforecast ...`, and the scripts in jobs/."""
