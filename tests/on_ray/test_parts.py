"""What needs no cluster: refusals, the pieces, the output folder and the Embedder's batches."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from crosslane.cli.loading import Loader
from crosslane.cli.on_ray.folder import building
from crosslane.cli.on_ray.pieces import Corpus, Reader
from crosslane.cli.on_ray.worker import Job, Worker
from crosslane.errors import InputError, OutputError
from crosslane.jobs.reading import ReadOptions
from crosslane.jobs.tasks import Embed
from tests.on_ray.rig import finish, make_texts, vectors_of, write
from tests.tiny_checkpoints import assert_close
from tests.tiny_vision import encoded, picture, save_vision


@pytest.fixture
def nowhere():
    """An address that is ours, and at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.parquet -o out", "no Ray cluster answers at 127.0.0.1:"),
        ("in.parquet", "needs a folder for -o"),
        ("- -o out", "needs a Parquet file or folder"),
        ("absent -o out", "absent: there is no such file"),
        ("full -o out", "notes.txt: it is not a whole Parquet file"),
        ("in.parquet -o out --column body", "there is no column 'body'"),
        ("in.parquet -o out --column id", "holds int64, not text"),
        ("in.parquet -o out --format csv", "reads only Parquet"),
        ("in.parquet -o out --device cuda:1", "names a GPU"),
        ("in.parquet -o full", "it already exists"),
        ("in.parquet -o in.parquet", "it is the input"),
        ("in.parquet -o out.npy", "writes a folder"),
        ("in.parquet -o absent/out", "create its folder first"),
        ("mixed -o mixed/out", "or inside it"),
        ("mixed -o out --id-column id", "b.parquet: its ids are string"),
    ],
)
def test_refusals_change_nothing(cli, tiny, nowhere, arguments, message):
    for name, id_ in (("in.parquet", 1), ("mixed/a.parquet", 1), ("mixed/b.parquet", "x")):
        write(name, id=[id_], text=["a"])
    Path("full").mkdir()
    Path("full/notes.txt").write_text("mine")
    before = sorted(Path().rglob("*"))
    assert message in cli("embed", tiny(), *arguments.split(), "--ray", nowhere).refusal
    assert sorted(Path().rglob("*")) == before


def test_without_the_extra(start, nowhere):
    hide = "import sys; sys.modules['ray'] = None"
    status, err = finish(start("embed", "m", "in", "-o", "out", "--ray", nowhere, setup=hide))
    assert (status, err.count("\n")) == (1, 1)
    assert 'pip install ".[ray]"' in err
    program = f"{hide}; import crosslane.cli.commands; import crosslane.ray"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[ray]"' in ended.stderr.splitlines()[-1]


@pytest.mark.parametrize("group", [1, 50, 1500, None])
def test_pieces_can_be_read_in_any_order(tmp_path, group):
    texts = [str(row) for row in range(3000)]
    write(tmp_path / "a.parquet", group, text=texts[:2500])
    write(tmp_path / "b/0.parquet", text=pa.array([], pa.string()))
    write(tmp_path / "b/1.parquet", group, text=texts[2500:])
    (tmp_path / "_SUCCESS").touch()
    pieces, reader = Corpus.find(tmp_path, ReadOptions()).cut(1), Reader()

    def read(piece):
        return [text for batch in reader.read(piece) for text in batch["text"].to_pylist()]

    assert [text for piece in pieces for text in read(piece)] == texts
    for piece in [*pieces[::3], *pieces[::-2]]:
        assert read(piece) == texts[piece.first_row :][: piece.stop - piece.start]


def test_a_changed_input_is_noticed(tmp_path):
    write(tmp_path / "a.parquet", text=["a", "b"])
    corpus = Corpus.find(tmp_path, ReadOptions())
    write(tmp_path / "a.parquet", text=["another"])
    with pytest.raises(InputError, match="finds 1 rows, not 2"):
        list(Reader().read(corpus.cut(1)[0]))
    with pytest.raises(InputError, match="changed during the job"):
        corpus.check_unchanged()


def _work(tiny, folder, drafts, **columns):
    write(folder / "in.parquet", **columns)
    corpus = Corpus.find(folder / "in.parquet", ReadOptions(id_column="id"))
    loader = Loader(str(tiny()), "cpu", "fp32", 1, None, None)
    (piece,) = corpus.cut(1)
    receipt = Worker(Job(Embed(), loader, corpus.id_type, drafts, Path("out")))(piece)
    return pq.read_table(drafts / receipt.file)


def test_an_empty_input_gives_the_columns(tiny, tmp_path):
    table = _work(tiny, tmp_path, tmp_path, id=pa.array([], pa.int8()), text=pa.array([], "string"))
    assert table.schema.types == [pa.int64(), pa.int8(), pa.list_(pa.float32(), 64)]


def test_a_workers_faults(tiny, tmp_path):
    with pytest.raises(InputError, match="row 2: the text is not valid UTF-8"):
        _work(tiny, tmp_path, tmp_path, id=[1, 2], text=[b"a", b"\xff"])
    with pytest.raises(OutputError, match="every node shares"):
        _work(tiny, tmp_path, tmp_path / "unshared", id=[1], text=["a"])
    for attempt in range(6):
        (tmp_path / f"0-{attempt}").touch()
    with pytest.raises(InputError, match="row 1: 6 workers died on the 2 rows from here"):
        _work(tiny, tmp_path, tmp_path, id=[1, 2], text=["a", "b"])


def test_only_first_results_are_published_and_only_all_together(tmp_path):
    with building(tmp_path / "out", tmp_path / "in") as folder:
        for name in "abcd":
            (folder.drafts / name).write_text(name)
        assert folder.accept(1, 2, "a")
        assert not folder.accept(1, 2, "b")
        with pytest.raises(OutputError, match="dropped 1 of its parts"):
            folder.publish(2)
        assert folder.accept(0, 2, "c")
        folder.publish(2)
    assert [path.read_text() for path in sorted(tmp_path.glob("*/*"))] == ["c", "a"]


def test_an_output_that_appears_meanwhile_costs_neither(tmp_path):
    with building(tmp_path / "out", tmp_path / "in") as folder:
        (folder.drafts / "a").write_text("ours")
        folder.accept(0, 1, "a")
        write(tmp_path / "out/theirs.parquet", text=["a"])
        with pytest.raises(OutputError, match="the whole output is in"):
            folder.publish(1)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["theirs.parquet"]
    assert [path.read_text() for path in folder.parts.iterdir()] == ["ours"]


@pytest.fixture(params=["numpy", "pandas", "pyarrow"])
def batch_of(request):
    import pandas as pd

    def numpy(columns):
        return {name: np.array(values, object) for name, values in columns.items()}

    return {"numpy": numpy, "pandas": pd.DataFrame, "pyarrow": pa.table}[request.param]


def test_the_embedder_adds_a_column(tiny, library, batch_of):
    from crosslane.ray import Embedder

    options = {"prefix": "query ", "dimensions": 8, "normalize": False}
    embedder = Embedder(tiny(), output_column="v", device="cpu", precision="fp32", **options)
    texts = make_texts(5)
    batch = embedder(given := batch_of({"text": texts}))
    assert type(batch) is type(given)
    assert np.asarray(batch["text"]).tolist() == texts
    is_arrow = isinstance(batch, pa.Table)
    vectors = vectors_of(batch.rename_columns({"v": "embedding"})) if is_arrow else list(batch["v"])
    assert_close(vectors, library.embed(texts, **options))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [7, 8], "text": ["a", None]}, r"in the row with id=8, text=\S+: the text is"),
        ({"id": ["x", "y"], "text": ["a", "cat " * 99]}, r"id='y', text='cat cat .*has more than"),
        ({"body": ["a"]}, r"no column 'text' \(found 'body'\)"),
        ({"text": ["a"], "embedding": [1]}, "already a column 'embedding'"),
    ],
)
def test_the_embedder_names_what_is_wrong(tiny, batch_of, columns, message):
    from crosslane.ray import Embedder

    with pytest.raises(InputError, match=message):
        Embedder(tiny(), device="cpu", long_text="refuse")(batch_of(columns))


def test_a_model_of_images_takes_a_column_of_files_but_not_the_commands_texts(tmp_path):
    from crosslane.ray import Embedder

    folder, files = save_vision(tmp_path), [encoded(picture(seed)) for seed in range(2)]
    embedder = Embedder(folder, column="bytes", device="cpu", precision="fp32")
    assert_close(vectors_of(embedder(pa.table({"bytes": files}))), embedder._model.embed(files))
    with pytest.raises(InputError, match=r"id=8, .*: the image is empty"):
        embedder(pa.table({"id": [7, 8], "bytes": [files[0], b""]}))
    loader = Loader(str(folder), "cpu", "fp32", 1, None, None)
    with pytest.raises(InputError, match="leave --ray out"):
        Worker(Job(Embed(), loader, None, tmp_path, tmp_path))
