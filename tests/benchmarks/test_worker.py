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
