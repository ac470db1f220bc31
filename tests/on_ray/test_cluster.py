"""On a real cluster: a head that runs nothing, and two workers with one CPU each."""

import os
import runpy
import signal
import socket
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.on_ray import rig
from tests.on_ray.rig import ON_CPU, finish, make_texts, until, vectors_of, write
from tests.tiny_checkpoints import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

NODE = {"num_gpus": 0, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}


@pytest.fixture(scope="module")
def running(ray_folder):
    from ray.cluster_utils import Cluster

    from crosslane.cli.on_ray.cluster import keeping_to_this_machine

    cluster = Cluster()
    try:
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        with keeping_to_this_machine():
            cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=quick, **NODE)
            yield cluster
    finally:
        cluster.shutdown()


@pytest.fixture
def cluster(running):
    while len(running.worker_nodes) < 2:
        running.add_node(num_cpus=1, **NODE)
    return running


@contextmanager
def joined(cluster):
    import ray

    with ray.init(cluster.address, log_to_driver=False):
        yield ray


def test_the_embedder_in_a_pipeline(cluster, tiny, library, tmp_path):
    from crosslane.ray import Embedder

    texts = make_texts(300)
    write(tmp_path / "in.parquet", key=range(300), body=texts)
    with joined(cluster) as ray:
        ray.data.read_parquet(str(tmp_path / "in.parquet"), override_num_blocks=2).map_batches(
            Embedder,
            fn_constructor_args=[tiny()],
            fn_constructor_kwargs={"column": "body", "precision": "fp32", "dimensions": 16},
            batch_format="pyarrow",
            batch_size=64,
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=1,
        ).write_parquet(str(tmp_path / "out"))
    table = pq.read_table(tmp_path / "out").sort_by("key")
    assert table["body"].to_pylist() == texts
    assert_close(vectors_of(table), library.embed(texts, dimensions=16))


def test_the_serve_example(cluster, tiny, library):
    pytest.importorskip("fastapi", reason="needs ray[serve]")
    import httpx
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/ray_serve.py"))
    texts, url = make_texts(3), f"http://127.0.0.1:{port}"
    with joined(cluster), httpx.Client(timeout=rig.PATIENCE, trust_env=False) as client:
        try:
            serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
            serve.run(example["build"]({"model": str(tiny())}))
            good, bad = client.post(url, json=texts), client.post(url, json=["a", 5])
        finally:
            serve.shutdown()
    np.testing.assert_allclose(good.json(), library.embed(texts), atol=0.02)
    assert bad.status_code == 400
    assert "text 1 is of type int" in bad.json()["error"]


def test_a_bad_row_is_named_and_leaves_no_output(cluster, start, tiny, tmp_path):
    texts = make_texts(300)
    texts[211] = "cat " * 100
    write(tmp_path / "in.parquet", text=texts)
    flags = ("--long-text", "refuse", "--ray", cluster.address, *ON_CPU)
    status, err = finish(start("embed", tiny(), "in.parquet", "-o", "out", *flags))
    assert status == 1
    assert err.splitlines()[-1].startswith("error: in.parquet, row 212: the text has more"), err
    assert "Traceback" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["in.parquet"]


def test_a_cluster_without_gpus_refuses_cuda(cluster, start, tiny, tmp_path):
    write(tmp_path / "in.parquet", text=["a"])
    flags = ("--ray", cluster.address, "--device", "cuda")
    status, err = finish(start("embed", tiny(), "in.parquet", "-o", "out", *flags))
    assert status == 1
    assert "cluster has no GPU" in err


def test_a_stopped_job_leaves_no_output(cluster, start, tiny, tmp_path):
    write(tmp_path / "in.parquet", text=["cat " * 40] * 200_000)
    job = start("embed", tiny(), "in.parquet", "-o", "out", "--ray", cluster.address, *ON_CPU)
    until(lambda: job.poll() is not None or list(tmp_path.glob(".out.*.tmp/parts/*")))
    job.terminate()
    status, err = finish(job)
    assert status == 128 + signal.SIGTERM, err
    assert [path.name for path in tmp_path.iterdir()] == ["in.parquet"]


def test_a_worker_dies_in_mid_job(cluster, start, tiny, library, tmp_path):
    texts = make_texts(40_000, words=30)
    ids = [f"doc-{row}" for row in range(len(texts))]
    write(tmp_path / "in/a.parquet", 7_000, id=ids[:25_000], text=texts[:25_000])
    write(tmp_path / "in/b.parquet", id=ids[25_000:], text=texts[25_000:])
    job = start("embed", tiny(), "in", "-o", "out", "--id-column", "id", "--ray", "auto", *ON_CPU)

    def one_engine_each():
        assert job.poll() is None, finish(job)
        found = {
            node: rig.engines_under(node.all_processes["raylet"][0].process.pid)
            for node in cluster.worker_nodes
        }
        return all(len(pids) == 1 for pids in found.values()) and found

    def accepted():
        return {int(path.stem[5:]) for path in tmp_path.glob(".out.*.tmp/parts/*")}

    def stopped_with_work_done_and_in_hand():
        assert job.poll() is None, finish(job)
        for node, (pid,) in engines.items():
            seen[node] |= rig.pieces_being_written(pid)
            if seen[node] & accepted():
                os.kill(pid, signal.SIGSTOP)
                until(lambda pid=pid: ") T " in Path(f"/proc/{pid}/stat").read_text(), 0.001)
                if in_hand := rig.pieces_being_written(pid):
                    return node, pid, in_hand
                os.kill(pid, signal.SIGCONT)
        return None

    engines = until(one_engine_each)
    seen = {node: set() for node in engines}
    node, pid, in_hand = until(stopped_with_work_done_and_in_hand, 0.005)
    unfinished, looked_done = in_hand - accepted(), (tmp_path / "out").exists()
    node.kill_raylet(check_alive=False)
    os.kill(pid, signal.SIGKILL)
    node.kill_all_processes(check_alive=False, allow_graceful=False)
    cluster.worker_nodes.remove(node)
    assert unfinished == in_hand
    assert not looked_done

    status, err = finish(job)
    assert status == 0, err
    assert "Embedded 40,000 texts with " in err
    assert "with 1 engine" not in err
    table = pq.read_table(tmp_path / "out")
    assert table.schema.types == [pa.int64(), pa.string(), pa.string(), pa.list_(pa.float32(), 64)]
    assert table["file"].to_pylist() == ["a.parquet"] * 25_000 + ["b.parquet"] * 15_000
    assert table["id"].to_pylist() == ids
    assert table["row"].to_pylist() == list(range(len(ids)))
    assert_close(vectors_of(table), library.embed(texts))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
