import pytest

from stforecast import backends
from tests.support.plugins import write_module  # noqa: F401


@pytest.fixture(scope="module")
def in_process_executor():
    """Execute all runs without Ray, also those of a module's other fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "select_executor", backends.open_in_process_executor)
        yield
