"""Causal detection of sensor faults. docs/faults.md states the rules and their thresholds."""
