"""`crosslane plan`: time every plan of a model, and report what that shows."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from crosslane.cli.loading import Loader
from crosslane.cli.outputs import keep_apart, print_out, tracing
from crosslane.cli.plan.findings import Report
from crosslane.cli.plan.formats import as_json, as_text
from crosslane.cli.plan.plot import open_plot
from crosslane.cli.plan.sizes import for_lane
from crosslane.cli.terminal import counting_off, say_on_a_terminal
from crosslane.cli.wording import count
from crosslane.engine.graphs.model import GraphModel
from crosslane.engine.images.model import ImageModel
from crosslane.engine.survey import survey

_LONGEST = 2.0  # seconds. A plan that is predicted to take longer is not measured.


def run(
    loader: Loader, sizes: Sequence[int], json: bool, plot: str | None, trace: str | None
) -> None:
    """The model loads last, so that a mistake in a path is reported at once."""
    if plot is not None:
        keep_apart(Path(plot), None, "standard output")
        if trace is not None:
            keep_apart(Path(trace), Path(plot), "the plot")
    with tracing(trace, None), nullcontext() if plot is None else open_plot(Path(plot)) as draw:
        say_on_a_terminal("Loading the model, and calibrating its plans.")
        with loader.load(keep_all=True) as model:
            graph = model._account if isinstance(model, GraphModel) else None
            unit = "sample" if graph else "image" if isinstance(model, ImageModel) else "token"
            sizes = for_lane(sizes, model._deployment.lanes[0], unit)
            steps = [f"Timing {count(size, unit)}" for size in sizes]
            rows = []
            with counting_off(steps) as advance:
                for row in survey(model, sizes, _LONGEST):
                    rows.append(row)
                    advance()
            precisions = {lane.device: lane.precision for lane in model.status().lanes}
        report = Report(loader.name, precisions, rows, _LONGEST, unit, graph)
        if draw is not None:
            draw(report)
    print_out(as_json(report) if json else as_text(report))
