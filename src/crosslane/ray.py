"""Embedding as a step of a Ray Data pipeline. It needs the `ray` extra."""

import os
import reprlib
from typing import Any

import numpy as np
import pyarrow as pa

from crosslane.engine import LongText, Usage, load
from crosslane.errors import InputError, TextError
from crosslane.jobs.tasks import Embed
from crosslane.jobs.workers import noun_of

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'crosslane.ray needs Ray ({error}); install it with: pip install ".[ray]"', name=error.name
    ) from error

__all__ = ["Embedder"]

_SHOWN_COLUMNS = 8


class Embedder:
    """For `Dataset.map_batches`: each actor loads the model once, and adds a column of vectors.

    The other options are those of `crosslane.load` and `Model.embed`, except that `device="auto"`
    and `threads=None` keep to the GPUs and CPUs that Ray gave the actor.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        column: str = "text",
        output_column: str = "embedding",
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        revision: str | None = None,
        prompt: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        long_text: LongText = "truncate",
    ) -> None:
        if ray.is_initialized() and (context := ray.get_runtime_context()).get_actor_id():
            given = context.get_assigned_resources()
            if device == "auto" and not given.get("GPU"):  # Ray does not hide the others' GPUs
                device = "cpu"
            if threads is None:
                threads = max(int(given.get("CPU", 0)), 1)
        self._column, self._output_column = column, output_column
        self._embed = Embed(prompt, prefix, dimensions, normalize, long_text)
        self._model = load(model, device, precision, threads, revision=revision)
        self._embed(self._model, [], Usage())  # checks the options

    def __call__(self, batch: Any) -> Any:
        """Takes a batch in any `batch_format`, and returns one in the same."""
        is_arrow = isinstance(batch, pa.Table)
        names = batch.column_names if is_arrow else list(batch)
        if self._column not in names:
            raise InputError(
                f"there is no column {self._column!r} (found {', '.join(map(repr, names))}); "
                "choose one with column="
            )
        if self._output_column in names:
            raise InputError(
                f"there is already a column {self._output_column!r}; "
                "drop it, or choose another name with output_column="
            )
        try:
            vectors = self._embed(self._model, _as_list(batch[self._column]), Usage()).values
        except TextError as error:
            # Ray cuts batches as it likes, so an index would mean nothing to the reader.
            shown = [
                *[name for name in names if name != self._column][:_SHOWN_COLUMNS],
                self._column,
            ]
            row = ", ".join(f"{name}={_show(batch[name], error.index)}" for name in shown)
            raise InputError(
                f"in the row with {row}: the {noun_of(self._model)} {error.reason}"
            ) from None
        if is_arrow:
            column = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
            return batch.append_column(self._output_column, column)
        if isinstance(batch, dict):
            return batch | {self._output_column: vectors}
        return batch.assign(**{self._output_column: list(vectors)})


def _as_list(column: Any) -> list[Any]:
    if isinstance(column, pa.ChunkedArray):
        return list(column.to_pylist())
    return list(np.asarray(column).tolist())


def _show(column: Any, index: int) -> str:
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 100
    return brief.repr(_as_list(column)[index])
