"""Validation of the arguments of the Athena table definitions."""

import pytest

from stforecast import UserError
from stforecast.storage.athena import generate_ddl


@pytest.mark.parametrize(
    ("output", "database", "message"),
    [
        ("results", "a", "s3:// URL"),
        ("s3://b/it's", "a", "quotes"),
        ("s3://b", "a-b", "--database"),
    ],
)
def test_invalid_output_or_database_is_rejected(output, database, message):
    with pytest.raises(UserError, match=message):
        generate_ddl(output, database)
