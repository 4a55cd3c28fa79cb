"""Groups of locations, which are forecast as sums or means."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple


class Group(NamedTuple):
    """Snapshots and bundles store these fields in this order."""

    name: str
    locations: tuple[str, ...]  # the members' ids; at least one
    method: Literal["sum", "mean"]


def drop_group_members(groups: Iterable[Group], ids: Collection[str]) -> tuple[Group, ...]:
    """Return `groups` without the locations `ids`, and without any group that is then empty."""
    reduced = (
        group._replace(locations=tuple(id_ for id_ in group.locations if id_ not in ids))
        for group in groups
    )
    return tuple(group for group in reduced if group.locations)
