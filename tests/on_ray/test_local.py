"""With no cluster running."""

import os

import pyarrow.parquet as pq
import pytest

from tests.on_ray import rig
from tests.on_ray.rig import ON_CPU, finish, make_texts, vectors_of, write
from tests.tiny_checkpoints import assert_close, cosines


def test_auto_starts_a_cluster_and_ends_it(start, tiny, library, tmp_path, ray_folder):
    from ray._private.services import find_gcs_addresses

    if find_gcs_addresses():
        pytest.skip("a Ray cluster is running on this machine, and auto would join it")
    texts = [*make_texts(100), *make_texts(50, words=90), None]
    write(tmp_path / "in.parquet", key=range(1000, 1151), text=texts)
    flags = ("--id-column", "key", "--long-text", "split", "--overlap", 4, *ON_CPU)
    job = start("embed", tiny(), "in.parquet", "-o", "out", "--ray", "auto", *flags)
    status, err = finish(job)
    assert status == 0, err
    chunks = library.embed_chunks([text or "" for text in texts], overlap=4)
    assert len(chunks.index) > len(texts)
    assert "starting a local one" in err
    assert "Kept a row for 1 empty text." in err
    assert f"Embedded 151 texts as {len(chunks.index)} chunks with 1 engine on cpu in fp32" in err
    table = pq.read_table(tmp_path / "out")
    assert table.drop_columns("embedding").to_pydict() == {
        "row": chunks.index.tolist(),
        "id": (chunks.index + 1000).tolist(),
        "start": chunks.start.tolist(),
        "end": chunks.end.tolist(),
    }
    assert_close(vectors_of(table), chunks.vectors)
    assert not rig.end_leftovers(ray_folder)


@pytest.mark.gpu
def test_the_command_uses_the_gpu(start, tiny, library, tmp_path):
    write(tmp_path / "in.parquet", text=(texts := make_texts(2000)))
    job = start("embed", tiny(), "in.parquet", "-o", "out", "--ray", "local", "--plan", "gpu")
    status, err = finish(job)
    assert status == 0, err
    assert " on cuda in fp16 (" in err
    assert cosines(vectors_of(pq.read_table(tmp_path / "out")), library.embed(texts)).min() > 0.9999


@pytest.mark.gpu
def test_an_embedder_runs_on_the_gpu_that_ray_gave_it(tiny, library):
    import ray

    from crosslane.cli.on_ray.cluster import keeping_to_this_machine
    from crosslane.ray import Embedder

    def look(model, texts):
        embedder = Embedder(model)
        vectors = embedder({"text": texts})["embedding"]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return embedder._model.device, visible, ray.get_gpu_ids(), vectors

    class Actor:
        def run(self, *arguments):
            return look(*arguments)

    texts = make_texts(500)
    with (
        keeping_to_this_machine(),
        ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False),
    ):
        actors = [ray.remote(Actor).options(num_cpus=1, num_gpus=n).remote() for n in (1, 0)]
        given, not_given = ray.get([actor.run.remote(tiny(), texts) for actor in actors])
    device, visible, ids, vectors = given
    assert (device, [visible]) == ("cuda:0", list(map(str, ids)))
    assert cosines(vectors, library.embed(texts)).min() > 0.9999
    assert not_given[0] == "cpu"
