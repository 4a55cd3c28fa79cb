"""The table of data.groups: a row for each group and member."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from stforecast.data.groups import Group, drop_group_members
from stforecast.errors import InputFileError
from stforecast.ingest.columns.kinds import LOCATION_NAME_PATTERNS
from stforecast.ingest.names import (
    format_names,
    get_natural_sort_key,
    get_spelling_key,
    match_each_id,
    normalise_location_id,
)
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.tables import open_table
from stforecast.ingest.tables.base import Table
from stforecast.settings import strip_credentials

logger = logging.getLogger(__name__)

GROUP_PATTERN = r"(group|corridor|route|area|district|region)( ?(id|name))?"
METHOD_PATTERN = r"method|aggregate|aggregation|agg"
METHODS: dict[str, Literal["sum", "mean"]] = {"sum": "sum", "mean": "mean", "average": "mean"}


def read_groups(
    settings: DataSettings, locations: Sequence[str], allow_absent: bool
) -> tuple[Group, ...]:
    """Return the groups, sorted by name and without retired members.

    Args:
        settings: Provides data.groups and data.retired.
        locations: The ids of the readings.
        allow_absent: Omit a group with a member that is not in `locations`, instead of raising.

    Raises:
        InputFileError: A row is incomplete or contradicts another, a member is unknown, or a group
            has the name of a location.
    """
    assert settings.groups
    name = f"data.groups: {strip_credentials(settings.groups)}"
    table = open_table(settings.groups, name, settings)
    table.set_has_header(True)
    texts, _ = table.read_columns(_find_columns(table), [])
    names, ids, *method_column = (text.map_values(normalise_location_id).tolist() for text in texts)
    spellings: dict[str, str] = {}  # the first of each group
    names = [spellings.setdefault(get_spelling_key(name), name) for name in names]
    known_ids = [*locations, *set(settings.retired or ()).difference(locations)]
    indices, known_id_set = match_each_id(ids, known_ids), set(known_ids)
    members, incomplete_names = defaultdict(set), set()
    methods: dict[str, Literal["sum", "mean"]] = {}
    for row_index, (group, id_) in enumerate(zip(names, ids, strict=True)):
        row = table.locate_row(row_index)
        if not (group or id_):
            continue
        if not (group and id_):
            raise row.create_error("needs both a group and a location. Complete or remove it.")
        if group in known_id_set:
            raise row.create_error(f"has the group {group!r}, which is a location's id. Rename it.")
        if text := method_column[0][row_index].lower() if method_column else "":
            if text not in METHODS:
                raise row.create_error(f"has the method {text!r}. Write sum or mean.")
            if methods.setdefault(group, METHODS[text]) != METHODS[text]:
                raise row.create_error(f"gives the group {group!r} a second method. Keep one.")
        if indices[row_index] >= 0:
            members[group].add(known_ids[indices[row_index]])
            continue
        problem = f"has the location {id_!r}, which data.readings lacks"
        if not allow_absent:
            raise row.create_error(f"{problem}. Correct the id, or list it in data.retired.")
        logger.warning(f"{row} {problem}, so the group {group!r} is not forecast")
        incomplete_names.add(group)
    groups = (
        Group(
            name, tuple(sorted(members[name], key=get_natural_sort_key)), methods.get(name, "sum")
        )
        for name in sorted(members.keys() - incomplete_names, key=get_natural_sort_key)
    )
    return drop_group_members(groups, settings.retired or ())


def _find_columns(table: Table) -> list[int]:
    """Return the columns of the group, the location and, if there is one, the method."""
    groups = table.match_columns("group") or table.match_columns(GROUP_PATTERN)
    patterns = (*LOCATION_NAME_PATTERNS, "members?")
    locations = [column for pattern in patterns for column in table.match_columns(pattern)]
    if not (groups and locations):
        raise InputFileError(
            table.name,
            f"{table.name} needs the columns `group` and `location`, and may have `method`. "
            f"It has {format_names(table.header)}.",
        )
    methods = table.match_columns(METHOD_PATTERN) or [
        column
        for column in table.find_columns_by_content(lambda cell: cell.lower() in METHODS)
        if column not in (groups[0], locations[0])
    ]
    return [groups[0], locations[0], *methods[:1]]
