"""Readings in memory, their splits, and the batches that are gathered from them.

All shapes in the project use these axis symbols:

    B batch     T time steps    P history       L lags      Q horizon
    N locations C channels      K targets       D width     H attention heads
    W weather columns           F covariates

An origin is the index of the last time step that a forecast may read. A slot is the index of a
time step within its local day.
"""
