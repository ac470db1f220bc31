"""The Program: a model as a list of ops."""

from dataclasses import dataclass

from crosslane.program.items import Form
from crosslane.program.ops import Attention, Conv, Embed, Input, Linear, Lookup, Op, Rows, Value
from crosslane.program.stored import Stored


@dataclass(frozen=True, eq=False)
class Program:
    """Ops in the order that they run: one with no inputs first, and the result last.

    If it has a `form`, each sequence of a batch is an item of that form, which counts as exactly
    `max_length` tokens. So items are queued, costed and batched as texts are.
    """

    ops: tuple[Op, ...]
    max_length: int  # of one sequence, in tokens
    paged: bool = False  # it runs Steps, and its Attentions keep a cache
    form: Form | None = None

    @property
    def output(self) -> Value:
        return self.ops[-1].out

    @property
    def input(self) -> Value | None:
        """What must come with a batch, if this is the later part of a cut."""
        return self.ops[0].out if isinstance(self.ops[0], Input) else None

    @property
    def table_sizes(self) -> tuple[int, int, int] | None:
        """How many ids, token types and positions there are, if this reads them."""
        embed = self.ops[0]
        if isinstance(embed, Lookup):
            return len(embed.words), 1, self.max_length
        if not isinstance(embed, Embed):
            return None
        return len(embed.words), len(embed.types), len(embed.positions)

    @property
    def cached_width(self) -> int:
        """How many numbers the cache holds for each token, over all the layers."""
        attentions = (op for op in self.ops if self.paged and isinstance(op, Attention))
        return sum(2 * op.kv_heads * op.head_width for op in attentions)

    def rows_of_each(self, value: Value) -> int:
        """How many rows of it an item, or the longest sequence, has."""
        return self.max_length if value.rows is Rows.TOKENS else value.pixels

    def products(self, op: Op) -> float:
        """The op's multiplications by weights, for each token. A head's are too few to count."""
        if not isinstance(op, Linear | Conv) or op.out.rows is Rows.SEQUENCES:
            return 0
        if op.out.rows is Rows.PIXELS:
            return op.weight.size * op.out.pixels / self.max_length
        return op.weight.size

    @property
    def is_quantized(self) -> bool:
        weights = (op.weight for op in self.ops if isinstance(op, Linear))
        return any(isinstance(weight, Stored) and weight.is_quantized for weight in weights)
