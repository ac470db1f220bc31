"""From a Program to kernel launches over one arena. Nothing here needs a real GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from crosslane.backends.cuda.kernels.attention import attention
from crosslane.backends.cuda.kernels.embed import embed
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.backends.cuda.kernels.linear import Candidate, Operands
from crosslane.backends.cuda.kernels.norm import norm
from crosslane.backends.cuda.kernels.pool import pool
from crosslane.backends.cuda.kernels.transfer import transfer
from crosslane.backends.cuda.staging import Bucket, Fields, bucket_size, stage
from crosslane.errors import DeviceError
from crosslane.program import (
    Attention,
    Batch,
    Embed,
    Floats,
    Linear,
    Norm,
    Op,
    Pool,
    Program,
    Rows,
    Value,
)
from crosslane.program.arena import plan_arena

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

Choose = Callable[[Operands], Candidate]
_Buffer = tuple[Value, torch.dtype]
# An op with its weights on the device. It keeps no hold on the Program's own arrays.
_Step = Callable[[Bucket, Fields[Tensor], Choose], list[Launch]]


class Lowered:
    """A Program's weights and buffers on a device. Each bucket uses the start of each buffer."""

    def __init__(
        self, program: Program, device: torch.device, precision: str, max_tokens: int
    ) -> None:
        self._device, self._dtype, self._output = device, DTYPES[precision], program.output
        # The 8 bits of bf16 are too few for the residual stream, so norms write it in fp32 too.
        normed = {
            op.out for op in program.ops if isinstance(op, Norm) and op.out.rows is Rows.TOKENS
        }
        self._also_fp32 = normed if precision == "bf16" else set()

        largest = Bucket(bucket_size(max_tokens))
        if largest.tokens * max(op.out.width for op in program.ops) >= 2**31:
            raise DeviceError(f"{max_tokens} tokens of this model overflow the kernels' indices")
        self._buffers = self._allocate(program, largest)
        self._steps = [self._step(op) for op in program.ops]

        pinned = device.type == "cuda"
        shape = largest.rows(self._output.rows), self._output.width
        self._host_out = torch.zeros(shape, dtype=torch.float32, device="cpu", pin_memory=pinned)
        self._host_in = torch.zeros(
            largest.size, dtype=torch.int32, device="cpu", pin_memory=pinned
        )
        self._device_in = torch.zeros(largest.size, dtype=torch.int32, device=device)

    def launches(self, bucket: Bucket, choose: Choose) -> list[Launch]:
        """A whole forward pass, from the staged batch to the result in host memory."""
        fields = bucket.fields(self._device_in)
        live_rows = fields.counts[0 if self._output.rows is Rows.TOKENS else 1 :]
        return [
            transfer(self._device_in, self._host_in[: bucket.size]),
            *(launch for step in self._steps for launch in step(bucket, fields, choose)),
            transfer(self._host_out, self._best(self._output, bucket), live_rows),
        ]

    def runner(self, bucket: Bucket, execute: Callable[[], object]) -> Callable[[Batch], Floats]:
        """Wrap `execute`, which runs the bucket's launches to their end, to take a batch."""
        fields, tile_rows = bucket.fields(self._host_in.numpy()), bucket.tile_rows
        out: Floats = self._host_out.numpy()
        by_token = self._output.rows is Rows.TOKENS

        def run(batch: Batch) -> Floats:
            stage(batch, fields, tile_rows)
            execute()
            return out[: batch.token_count if by_token else batch.sequence_count].copy()

        return run

    def clear(self) -> None:
        """Stage an empty batch, which any bucket's launches can run on."""
        self._host_in.zero_()

    def _step(self, op: Op) -> _Step:
        out, inputs, view, best = op.out, op.inputs, self._view, self._best
        dtype = self._dtype_of(out)
        match op:
            case Embed():
                tables = [self._upload(t, dtype) for t in (op.words, op.types, op.positions)]
                return lambda b, fields, _: [
                    embed(view(out, b), tables, fields.tokens, fields.counts)
                ]
            case Norm():
                affine = self._upload(op.weight), self._upload(op.bias), op.epsilon

                def norm_step(b: Bucket, *_: object) -> list[Launch]:
                    copy = best(out, b) if out in self._also_fp32 else None
                    residual = best(inputs[1], b) if len(inputs) > 1 else None
                    return [norm(view(out, b), copy, best(inputs[0], b), residual, *affine)]

                return norm_step
            case Linear():
                rest = self._upload(op.weight, dtype), self._upload(op.bias, dtype), op.activation

                def linear_step(b: Bucket, _: object, choose: Choose) -> list[Launch]:
                    operands = Operands(view(out, b), view(inputs[0], b), *rest)
                    return [choose(operands).bind(operands)]

                return linear_step
            case Attention():
                bias = None if op.distance_bias is None else self._upload(op.distance_bias)
                heads = op.heads, op.scale, bias
                return lambda b, f, _: [
                    attention(
                        view(out, b), view(inputs[0], b), *heads, f.tiles, f.counts, b.tile_rows
                    )
                ]
            case Pool():
                modes = op.modes
                return lambda b, fields, _: [
                    pool(columns, best(inputs[0], b), mode, fields.offsets, fields.counts)
                    for mode, columns in zip(modes, view(out, b).chunk(len(modes), 1), strict=True)
                ]

    def _allocate(self, program: Program, largest: Bucket) -> dict[_Buffer, Tensor]:
        uses = [[b for v in (op.out, *op.inputs) for b in self._forms(v)] for op in program.ops]
        sizes = {
            (value, dtype): largest.rows(value.rows) * value.width * dtype.itemsize
            for use in uses
            for value, dtype in use
        }
        offsets, size = plan_arena(uses, {b: size + -size % 1024 for b, size in sizes.items()})
        arena = torch.zeros(size, dtype=torch.uint8, device=self._device)
        return {
            (value, dtype): arena[at : at + sizes[value, dtype]].view(dtype).view(-1, value.width)
            for (value, dtype), at in offsets.items()
        }

    def _dtype_of(self, value: Value) -> torch.dtype:
        return self._dtype if value.rows is Rows.TOKENS else torch.float32

    def _forms(self, value: Value) -> list[_Buffer]:
        own = (value, self._dtype_of(value))
        return [own, (value, torch.float32)] if value in self._also_fp32 else [own]

    def _view(self, value: Value, bucket: Bucket) -> Tensor:
        return self._buffers[self._forms(value)[0]][: bucket.rows(value.rows)]

    def _best(self, value: Value, bucket: Bucket) -> Tensor:
        """The value in the most precise form that it has."""
        return self._buffers[self._forms(value)[-1]][: bucket.rows(value.rows)]

    def _upload(self, array: Floats, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(array, device=self._device).to(dtype)
