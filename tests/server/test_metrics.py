"""/metrics and /status.json: a Monitor on real models with made-up records, then a real server."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import crosslane
from crosslane.engine.dispatch import ENGINE
from crosslane.server.monitoring.devices import Device
from crosslane.server.monitoring.monitor import MAX_JOBS, Monitor
from crosslane.server.record import Record


class Scrape:
    def __init__(self, body):
        families = list(text_string_to_metric_families(body.decode()))
        assert all(family.type != "unknown" for family in families)
        self.samples = [sample for family in families for sample in family.samples]
        series = [(sample.name, *sorted(sample.labels.items())) for sample in self.samples]
        assert len(set(series)) == len(series)

    def __call__(self, name, **labels):
        """The values of the series that have these labels."""
        return [
            sample.value
            for sample in self.samples
            if sample.name.removeprefix("crosslane_") == name
            and labels.items() <= sample.labels.items()
        ]


def record(**fields):
    return Record("r", "/embed", 0.0, **{"model": "a", "lane": "cpu", "status": 200, **fields})


def scrape(monitor):
    return Scrape(monitor.metrics()[0])


def report(monitor, since=0):
    return json.loads(monitor.snapshot(since))


@pytest.fixture(scope="module")
def models(tiny):
    with crosslane.load(tiny(), "cpu", "fp32") as a, crosslane.load(tiny(), "cpu", "fp32") as b:
        yield {"a": a, "b": b}


@pytest.fixture
def running():
    return []


@pytest.fixture
def monitor(models, running):
    monitor = Monitor(running)
    monitor.watch({name: model._deployment for name, model in models.items()})
    return monitor


@pytest.fixture
def cpu(models):
    return models["a"]._deployment.backends[0]


def test_it_answers_before_the_models_are_loaded():
    monitor = Monitor([record(model="", offline=True)])
    monitor.finished(record(model="", status=503))
    monitor.tick(time.monotonic() + 1)
    values = scrape(monitor)
    assert values("ready") == [0]
    assert values("requests_total", status="503") == [1]
    assert report(monitor)["state"] == "loading"


def test_only_successes_count_towards_latency_and_tokens(monitor):
    for total in (0.0002, 0.001, 0.0011, 1000):
        monitor.finished(record(total=total, queueing=0.25, tokens=10, inputs=2, truncated=1))
        scrape(monitor)  # which must not leave a stale copy
    monitor.finished(record(status=429, tokens=99))
    monitor.finished(record(offline=True, lane="cuda:0", total=3))
    values, online = scrape(monitor), {"model": "a", "priority": "online"}
    for bound, count in {"0.00025": 1, "0.001": 2, "0.0015": 3, "300.0": 3, "+Inf": 4}.items():
        assert values("request_duration_seconds_bucket", **online, le=bound) == [count]
    assert values("request_duration_seconds_count", lane="cpu") == [4]
    assert values("request_duration_seconds_sum", priority="offline", lane="cuda:0") == [3]
    assert values("stage_duration_seconds_sum", **online, stage="queue") == [1]
    assert values("requests_total", route="/embed", priority="online") == [4, 1]
    assert values("tokens_total", **online) == [40]
    assert values("inputs_total", **online) == [8]
    assert values("truncated_inputs_total", **online) == [4]


@pytest.mark.parametrize(
    ("name", "shown"),
    [('a"} 1\nup{b="\\n %s %d é\\',) * 2, ("not utf-8 \udc80", "not utf-8 \\udc80")],
)
def test_a_models_name_stays_a_label(models, name, shown):
    monitor = Monitor([record(model=name, offline=True, tokens=5)])
    monitor.watch({name: models["a"]._deployment})
    monitor.finished(record(model=name))
    values = scrape(monitor)
    assert {each.labels["model"] for each in values.samples if "model" in each.labels} == {shown}
    assert values("request_duration_seconds_count", model=shown) == [1]
    assert values("queued_tokens", model=shown) == [0, 5]
    assert report(monitor)["models"][0]["name"] == report(monitor)["jobs"][0]["model"] == shown


def test_queue_depth_and_jobs_follow_the_running_requests(monitor, running):
    running += [record(model=""), record(tokens=9), record(model="b", tokens=5000)]
    running += [record(offline=True, tokens=100, tokens_done=30) for _ in range(50)]
    values, status = scrape(monitor), report(monitor)
    assert values("requests_in_progress") == [3, 50]
    assert values("queued_tokens", model="a") == [9, 3500]
    assert values("queued_tokens", model="b", priority="online") == [5000]
    assert status["job_count"] == 51
    assert [job["tokens"] for job in status["jobs"]] == [5000] + [100] * (MAX_JOBS - 1)
    running.clear()
    assert scrape(monitor)("queued_tokens") == [0] * 4


def test_models_have_their_own_batches_and_share_a_lanes_counters(monitor, models, cpu):
    before = scrape(monitor)("batches_total", plan="cpu")
    models["a"].embed(["one"])
    models["b"].embed(["two"], priority="offline")
    values = scrape(monitor)
    assert np.subtract(values("batches_total", plan="cpu"), before).tolist() == [1, 0, 0, 1]
    busy = [ENGINE.station(cpu, offline).busy for offline in (False, True)]
    assert values("lane_busy_seconds_total", lane="cpu") == busy
    assert values("suspensions_total") == [cpu.gate.suspensions]
    assert values("process_resident_memory_bytes")[0] > 2**24


def test_a_lane_is_down_while_any_model_cannot_use_it(monitor, models, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(models["b"]._deployment.offline.plans[0], "fault", "it fell over")
        assert scrape(monitor)("lane_up") == [0]
        assert report(monitor)["state"] == "degraded"
        assert report(monitor)["lanes"][0]["problem"] == "it fell over"
    assert scrape(monitor)("lane_up") == [1]
    assert report(monitor)["state"] == "ready"


@pytest.mark.parametrize("count", [1, 100, 101, 4096])
def test_time_to_yield_is_the_engines_percentile(cpu, count):
    device, yields = Device(cpu), np.random.default_rng(0).random(count).tolist()
    device.gate = SimpleNamespace(suspensions=count, yields=lambda: yields)
    assert device.time_to_yield() == sorted(yields)[count * 99 // 100]


def test_load_leaves_out_suspensions_and_spreads_a_long_batch(cpu, monkeypatch):
    online, offline = SimpleNamespace(busy=5.0), SimpleNamespace(busy=7.0)
    stations = {False: online, True: offline}
    monkeypatch.setattr(ENGINE, "station", lambda _, offline=False: stations[offline])
    device = Device(SimpleNamespace(device="cpu", gate=SimpleNamespace(suspended=3.0)))
    online.busy += 0.5
    offline.busy += 1.5
    device.gate.suspended += 0.5
    assert device.load(2.0) == (0.25, 0.5)
    offline.busy += 2.5
    assert [device.load(1.0) for _ in range(4)] == [(0, 1), (0, 1), (0, 0.5), (0, 0)]


def test_history_has_each_seconds_percentiles(monitor):
    totals, now = np.random.default_rng(0).lognormal(-6, 1, 1000), time.monotonic()
    monitor.tick(now + 1)
    for total in totals:
        monitor.finished(record(total=total, tokens=3))
    monitor.finished(record(status=429, offline=True))
    monitor.tick(now + 3)
    monitor.tick(now + 4)
    _, busy, quiet = report(monitor)["history"]
    p50, p99 = 1e3 * np.percentile(totals, [50, 99], method="inverted_cdf")
    wanted = {"p50": p50, "p99": p99, "requests": 500, "tokens": 1500, "failed": 0}
    assert busy["online"] == pytest.approx(wanted, rel=0.023)
    assert (busy["offline"]["p50"], busy["offline"]["failed"]) == (None, 0.5)
    assert quiet["online"]["p99"] is None
    assert report(monitor)["recent"]["online"]["p99"] == busy["online"]["p99"]
    assert report(monitor, since=busy["time"])["history"] == [quiet]

    for second in range(5, 700):
        monitor.tick(now + second)
    assert len(report(monitor)["history"]) == 300
    assert report(monitor)["recent"]["online"] == quiet["online"]


def test_a_server_counts_what_it_answers(server):
    before = Scrape(server.http.get("/metrics").content)
    reply = server.post("/offline/embed", inputs=["word " * 2000, "two"])
    refusal = server.post("/embed", inputs=1.5)
    server.until_logged("request", id=refusal.headers["x-request-id"])
    metrics = server.http.get("/metrics")
    assert metrics.headers["content-type"].startswith("text/plain; version=0.0.4")
    after, offline = Scrape(metrics.content), {"model": "embedder", "priority": "offline"}

    def rise(name, **labels):
        return sum(after(name, **labels)) - sum(before(name, **labels))

    assert rise("requests_total", route="/embed", status=str(refusal.status_code)) == 1
    assert rise("request_duration_seconds_count", **offline, lane="cpu") == 1
    assert rise("tokens_total", **offline) == int(reply.headers["x-compute-tokens"])
    assert rise("truncated_inputs_total", **offline) == 1
    assert rise("batches_total", **offline) >= 1
    assert after("requests_in_progress") == [0, 0]
