"""The Athena table definitions, against the shipped file and the files on S3."""

import re
import sys

from stforecast.storage import find_files, open_store
from stforecast.storage.athena import generate_ddl
from stforecast.storage.schemas import SCHEMAS
from stforecast.storage.tables import write_rows
from tests.support import REPOSITORY, run_command


def test_shipped_ddl_matches_generated_ddl():
    arguments = ("-m", "stforecast.storage.athena", "s3://YOUR-BUCKET/stforecast")
    expected = run_command(sys.executable, *arguments, cwd=REPOSITORY).stdout
    remedy = f"Run: python {' '.join(arguments)} > cluster/athena.sql"
    assert (REPOSITORY / "cluster" / "athena.sql").read_text() == expected, remedy


def test_each_location_contains_only_its_own_table(bucket):
    store = open_store(bucket)
    for table in SCHEMAS:
        write_rows(store, table, table, [])
    pattern = r"TABLE `city`.`(\w+)`.*?LOCATION '(.*?)'"
    locations = dict(re.findall(pattern, generate_ddl(f"{bucket}/", "city"), re.DOTALL))
    assert locations.keys() == SCHEMAS.keys()
    for table, location in locations.items():
        assert find_files(f"{location}**") == [f"{location}{table}.parquet"]
