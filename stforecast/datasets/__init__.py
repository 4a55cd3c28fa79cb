"""Named data sets: their catalogue, their published protocols, and the cache of their files."""

from stforecast.datasets.catalogue import expand_dataset, get_dataset, is_same_dataset

__all__ = ["expand_dataset", "get_dataset", "is_same_dataset"]
