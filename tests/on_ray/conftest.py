import os
import secrets
import shutil
import tempfile
from importlib.util import find_spec

import pytest

import crosslane
from tests.cli.conftest import _calibrating_apart, _profiles, cli, start  # noqa: F401
from tests.on_ray.rig import SETTINGS, end_leftovers


@pytest.fixture(scope="module", autouse=True)
def ray_folder():
    """Ray's files, by which the processes that these tests start are also known."""
    if not find_spec("ray"):
        pytest.skip('needs Ray: pip install ".[ray]"')
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # short, as it holds sockets
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            patch.delenv(name)
        # Given no token, Ray would make one in the home folder.
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        for name, value in (SETTINGS | own).items():
            patch.setenv(name, value)
        yield folder
    left = end_leftovers(folder)
    shutil.rmtree(folder, ignore_errors=True)
    assert not left


@pytest.fixture(scope="session")
def library(tiny):
    with crosslane.load(tiny(), "cpu", "fp32") as model:
        yield model
