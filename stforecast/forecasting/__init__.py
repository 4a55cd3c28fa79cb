"""Stored models: bundles, the current model's pointer, and forecasts. Never imports training."""
