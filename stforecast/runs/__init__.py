"""A run: one model trained with one seed on one snapshot, scored and stored."""
