import pytest

from pipeline.testing import clock


@pytest.fixture
def time():
    """A clock that stands still until the test advances it."""
    with clock() as moved:
        yield moved
