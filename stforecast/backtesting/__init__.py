"""Backtests: forecasts from rolling origins at the end of the data, and their errors."""
