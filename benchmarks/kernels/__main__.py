"""Each kernel's time and share of the measured roofline, beside the vendor's library."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import machine
from benchmarks.kernels.series import run
from benchmarks.processes import Launcher
from benchmarks.report import Report


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="(cuda, if there is a GPU)")
    add("--only", default="", metavar="TEXT", help="the work with this in its name, such as ladder")
    add("--plot", type=Path, default=Path("out/kernels.png"), metavar="FILE", help="(%(default)s)")
    add("--json", type=Path, metavar="FILE", help="save the figures here as they come")
    add("--logs", type=Path, default=Path("out/logs"), metavar="DIR", help="(%(default)s)")
    add("--timeout", type=float, default=90, help="seconds for one row (90)")
    add("--small", action="store_true", help="tiny sizes, to try it out; the figures mean nothing")
    options = parser.parse_args(arguments)
    context = machine.describe()
    device = options.device or ("cpu" if context["gpu"] == "none" else "cuda")
    report, launcher = Report(context, options.json), Launcher(options.logs, options.timeout, {})
    run(launcher, report, device, options.plot, options.small, options.only)
    report.finish()
    return int(any(figure.problem for figure in report.figures.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker is ended too
    sys.exit(main())
