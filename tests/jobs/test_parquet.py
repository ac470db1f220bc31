import io
from importlib.util import find_spec

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from crosslane.errors import InputError


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "type_", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_every_kind_of_string_is_read(read, type_):
    content = parquet({"Text": pa.array(["é", None, "b"]).cast(type_)})
    assert read("a.parquet", content).texts == ["é", "", "b"]


def test_rows_keep_their_order_across_row_groups_under_any_name(read):
    texts = [f"text {i}" for i in range(1000)]
    content = parquet({"id": range(1000), "text": texts}, row_group_size=300)
    result = read("part-0000", content, id_column="id")
    assert (result.texts, result.ids) == (texts, list(range(1000)))
    assert result.places == list(range(1, 1001))


def test_the_text_can_be_its_own_id(read):
    assert read("a.parquet", parquet({"text": ["a"]}), id_column="text").ids == ["a"]


WHOLE = parquet({"text": [f"text {i}" for i in range(100)]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (parquet({"body": ["a"]}), r"no column 'text' \(found 'body'\)"),
        (parquet({"text": [1]}), "holds int64, not text"),
        (parquet({"text": [b"\xff"]}), "row 1: .*cannot be read"),
        (WHOLE[:-20], "not a whole Parquet file"),
        (WHOLE[:5] + b"\xff" * 200 + WHOLE[205:], "row 1: .*cannot be read"),
        (b"", "not a whole Parquet file"),
        (b"id,text\n1,a\n", "not a whole Parquet file"),
    ],
    ids=["column", "type", "bytes", "cut off", "damaged", "empty", "csv"],
)
def test_a_fault_is_named(read, content, message):
    with pytest.raises(InputError, match=f"a.parquet.*{message}"):
        read("a.parquet", content)


@pytest.mark.skipif(bool(find_spec("pandas")), reason="with pandas, pyarrow converts nanoseconds")
@pytest.mark.parametrize(
    ("value", "type_", "cause"),
    [
        (2**63 - 1, pa.timestamp("us"), "out of the range"),
        (2**31 - 1, pa.date32(), "out of the range"),
        (1, pa.timestamp("ns"), "finer than a microsecond"),
        (1, pa.duration("ns"), "finer than a microsecond"),
    ],
)
def test_an_id_that_python_cannot_hold_is_named(read, value, type_, cause):
    content = parquet({"id": pa.array([0, value], type_), "text": ["a", "b"]})
    with pytest.raises(InputError, match=f"parquet, row 2: the id.*{cause}.*--id-column$"):
        read("a.parquet", content, id_column="id")
