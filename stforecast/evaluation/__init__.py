"""Metrics, baseline scores and the calibration of prediction intervals."""
