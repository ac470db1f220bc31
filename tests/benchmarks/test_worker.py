import pytest

from benchmarks import BenchmarkError
from benchmarks.processes import Launcher
from benchmarks.worker import Worker


@pytest.mark.parametrize(
    ("start", "timeout", "message"),
    [
        ("import os; os.write(2, b'last words'); os._exit(3)", 60, "status 3: last words"),
        ("import signal; signal.pause()", 0.1, "no answer"),
    ],
)
def test_a_crash_or_a_hang_becomes_the_answer_to_every_request(
    tmp_path, monkeypatch, start, timeout, message
):
    (tmp_path / "numpy.py").write_text(start)  # every worker imports it
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    worker = Worker(Launcher(tmp_path, timeout, {}), "broken")
    for _ in range(2):
        with pytest.raises(BenchmarkError, match=message):
            worker.call("measure", 0)


def test_a_request_has_its_own_time_limit_and_a_hang_logs_its_stack(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text(
        "import time\nclass Sleeper:\n    def doze(self, seconds): time.sleep(seconds)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    worker = Worker(Launcher(tmp_path, 60, {}), "sleeper", "sleeper:Sleeper")
    worker.call("doze", 0)
    with pytest.raises(BenchmarkError, match="hung"):
        worker.call("doze", 60, within=0.1)
    assert worker.is_closed
    assert "in doze" in (tmp_path / "sleeper.log").read_text()
