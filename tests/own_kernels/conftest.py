import pytest

from crosslane.backends.cuda.own import records


@pytest.fixture(autouse=True)
def nothing_registered():
    yield
    records.registered.clear()
    records.choices.clear()
