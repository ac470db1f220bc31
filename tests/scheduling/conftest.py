import pytest

from crosslane.scheduling import Station
from tests.scheduling.simulation import Simulation, cpu_speed, gpu_speed, make_plan


@pytest.fixture
def sim():
    return Simulation()


@pytest.fixture
def cpu():
    return make_plan((Station("cpu", 1), cpu_speed()))


@pytest.fixture
def gpu():
    return make_plan((Station("gpu", 2), gpu_speed()))
