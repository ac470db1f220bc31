"""What `plan` makes of a survey, on made-up times."""

import json
import math
from xml.etree import ElementTree

import matplotlib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.cli.plan.findings import Report
from crosslane.cli.plan.formats import as_json, as_text
from crosslane.cli.plan.plot import draw, open_plot
from crosslane.cli.plan.sizes import DEFAULT_SIZES, MOST_SIZES, MOST_TOKENS, parse_sizes
from crosslane.cli.wording import milliseconds
from crosslane.engine.survey import Row
from crosslane.errors import InputError

seeded = settings(derandomize=True, database=None, deadline=None)
SIZE_LISTS = st.lists(st.integers(1, MOST_TOKENS), min_size=1, max_size=MOST_SIZES)


def report_of(times, sizes=(10, 100, 1000), name="model", error=0.0):
    """`times` has each plan's milliseconds at each size."""
    rows = []
    for index, tokens in enumerate(sizes):
        true = {plan: each[index] / 1e3 for plan, each in times.items()}
        predicted = {plan: seconds * (1 + error) for plan, seconds in true.items()}
        measured = {plan: seconds for plan, seconds in true.items() if predicted[plan] <= 2}
        routed = 1.1 * min(measured.values()) if measured else None
        rows.append(Row(tokens, predicted, measured, routed, min(true, key=true.get)))
    return Report(name, {plan: "fp16" for plan in times if "+" not in plan}, rows, 2.0)


def words(*arguments, **options):
    return " ".join(as_text(report_of(*arguments, **options)).split())


@st.composite
def reports(draw, least_gpus=0, most_gpus=3):
    sizes = sorted(draw(st.sets(st.integers(1, MOST_TOKENS), min_size=1, max_size=6)))
    gpus = [f"cuda:{index}" for index in range(draw(st.integers(least_gpus, most_gpus)))]
    plans = [*gpus, "cpu", *(name for gpu in gpus for name in (f"cpu+{gpu}", f"{gpu}+cpu"))]
    time = st.sampled_from([1.0, 2.0]) | st.floats(0.001, 1e7)  # so that there are ties
    series = st.lists(time, min_size=len(sizes), max_size=len(sizes))
    return report_of({plan: draw(series) for plan in plans}, sizes, draw(st.text(max_size=200)))


@seeded
@given(SIZE_LISTS, st.sampled_from([",", ", ", " , "]))
def test_sizes_come_back_in_order_and_once_each(sizes, comma):
    assert parse_sizes(comma.join(map(str, sizes))) == tuple(sorted(set(sizes)))


@seeded
@given(st.text() | st.text("0123456789, -+_.e²٣"))
def test_any_text_gives_sound_sizes_or_a_refusal(text):
    try:
        sizes = parse_sizes(text)
    except InputError:
        return
    assert set(map(str, sizes)) == {part.strip() for part in text.split(",")}
    assert 1 <= sizes[0] <= sizes[-1] <= MOST_TOKENS


@pytest.mark.parametrize(
    "text",
    [
        "",
        "0",
        "-8",
        "8,",
        "8 64",
        "1.5",
        "1,000",
        "1048577",
        "9" * 5000,
        str([*range(1, 66)])[1:-1],
    ],
    ids=lambda text: text[:10],
)
def test_bad_sizes_are_refused(text):
    with pytest.raises(InputError, match="--sizes"):
        parse_sizes(text)


def test_the_default_sizes_are_mostly_not_those_of_calibration():
    assert parse_sizes(None) == DEFAULT_SIZES
    assert [size for size in DEFAULT_SIZES if size.bit_count() == 1] == [8, 32768]


@seeded
@given(reports(least_gpus=1))
def test_the_crossovers_tell_the_winner_at_every_size(report):
    crossovers = report.crossovers()
    winners = ["gpu" if gpu < cpu else "cpu" for cpu, gpu in report.cpu_and_gpu()]
    changes = [index for index in range(1, len(winners)) if winners[index] != winners[index - 1]]
    assert (report.gpu_lead() > 0) == (winners[0] == "gpu")
    for index, crossover in zip(changes, crossovers, strict=True):
        low, high = report.rows[index - 1].tokens, report.rows[index].tokens
        assert low <= round(crossover.tokens, 3) <= high
        assert crossover.faster_above == winners[index]


@seeded
@given(st.floats(9, 32000), st.floats(0.1, 1))
def test_the_crossover_of_two_power_laws_is_exact(tokens, steeper):
    times = {
        "cpu": [(size / tokens) ** (0.2 + steeper) for size in DEFAULT_SIZES],
        "cuda:0": [(size / tokens) ** 0.2 for size in DEFAULT_SIZES],
    }
    (crossover,) = report_of(times, DEFAULT_SIZES).crossovers()
    assert math.isclose(crossover.tokens, tokens)
    assert math.isclose(crossover.seconds, 1e-3)


@settings(seeded, max_examples=50)
@given(reports(most_gpus=8))
def test_any_report_fits_the_terminal_and_names_every_plan(report):
    lines = as_text(report).split("\n")
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    assert set(report.plans) <= {word for line in lines for word in line.split()}
    assert json.loads(as_json(report), parse_constant=pytest.fail)["plans"] == report.plans


@pytest.mark.parametrize(
    ("times", "sentence"),
    [
        (
            {"cpu": [0.36, 1, 5], "cuda:0": [0.13, 0.2, 0.3]},
            "No crossover: cuda:0 beats cpu at every size. At 10 tokens, cpu wins once other work "
            "holds cuda:0 up for more than 0.230 ms.",
        ),
        (
            {"cpu": [1, 4, 40], "cuda:0": [2, 2, 3]},
            "Crossover: cpu is faster below about 32 tokens, and cuda:0 above. At 10 tokens, cpu "
            "is 1.00 ms ahead even when cuda:0 is idle.",
        ),
        (
            {"cpu": [1, 4, 4], "cuda:0": [2, 2, 8]},
            "cpu is faster at first, then cuda:0 from about 32 tokens, then cpu from about 320",
        ),
        (
            {"cpu": [3, 4, 5], "cuda:0": [9, 1, 1], "cuda:1": [1, 9, 9]},
            "the fastest GPU beats cpu at every size. At 10 tokens, cpu wins once other work "
            "holds every GPU up for more than 2.00 ms.",
        ),
        (
            {"cpu": [1, 9, 90], "cuda:0": [2, 2, 2], "cpu+cuda:0": [3, 2.4, 10]},
            "cpu+cuda:0 loses at every size, taking from 20% longer (at 100 tokens) to 5.0 times "
            "as long (at 1,000 tokens).",
        ),
        (
            {"cpu": [9, 9, 9], "cuda:0": [2, 2, 2], "cuda:0+cpu": [1.98, 1.5, 3]},
            "cuda:0+cpu wins at 100 tokens, taking 25% less time. It is within 5% at 10 tokens. "
            "It loses at 1,000 tokens, taking 50% longer.",
        ),
        (
            {"cpu": [9, 9, 9], "cuda:0": [2, 2, 2], "cuda:0+cpu": [2, 1.5, 1]},
            "wins at 100 to 1,000 tokens, taking up to 50% less time (at 1,000 tokens).",
        ),
        ({"cpu": [1, 2, 3]}, "cpu is the only device in use, so there is one plan"),
        ({"cuda:0": [1, 2, 3], "cuda:1": [1, 2, 3]}, "The CPU is not in use"),
        ({"cpu": [3e3, 4e3, 5e3]}, "Nothing was measured"),
    ],
)
def test_the_findings_are_put_in_words(times, sentence):
    assert sentence in words(times)


def test_a_plan_that_was_not_measured_is_shown_and_adds_no_error():
    times = {"cpu": [1, 100, 5000], "cuda:0": [2, 3, 4]}
    shown = words(times, error=0.08)
    assert "predicted to be over 2 s" in shown
    assert "1,000 5,400 - 4.32 4.00* cuda:0 4.40 +10%" in shown
    assert "median error is 8.0%, over 5 measured times" in shown
    assert "the router took at worst 10% longer" in shown
    last = json.loads(as_json(report_of(times)))["rows"][-1]
    assert last["measured"] == {"cpu": None, "cuda:0": 0.004}


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0, "0.000"), (16e-6, "0.016"), (9.999e-3, "10.0"), (12.3456, "12,346")]
)
def test_times_have_three_figures(seconds, shown):
    assert milliseconds(seconds) == shown


def test_the_plot_has_lines_points_and_the_crossover():
    (axes,) = draw(report_of({"cpu": [1, 4, 4000], "cuda:0": [2, 2, 3]})).axes
    drawn = [(line.get_linestyle(), list(line.get_ydata())) for line in axes.lines]
    assert ("-", [1, 4, 4000]) in drawn
    assert ("None", [1, 4]) in drawn
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert [text.get_text() for text in axes.texts] == ["crossover, about 32 tokens"]


@pytest.mark.filterwarnings("error")
def test_any_name_is_drawn_as_plain_text(tmp_path):
    path = tmp_path / "a.svg"
    with matplotlib.rc_context({"text.usetex": True}), open_plot(path) as save:
        save(report_of({"cpu": [1]}, [8], name="a$\\frac{$ -- 模型\x1b\udce9"))
    assert ElementTree.parse(path).getroot().tag.endswith("svg")
    assert "a$\\frac{$" in path.read_text()
