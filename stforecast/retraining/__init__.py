"""Nightly retraining: input validation, the gate, publishing, rollback and retention."""
