"""Transformers' BERT with mean pooling and normalization, as the peers run or export it."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import BertModel


class Encoder(torch.nn.Module):
    """Calls the model's layers directly, with a plain additive mask or with none.

    Transformers' own mask creation reads the mask on the host, which a CUDA graph cannot capture,
    and exports as a pattern that not every ONNX Runtime can fuse.
    """

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        super().__init__()
        self.bert = BertModel.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
        self.eval().requires_grad_(False)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        hidden = self.bert.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
        if attention_mask is None:
            total = self.bert.encoder(hidden)[0].sum(1)
        else:
            bias = (1.0 - attention_mask.unsqueeze(1).unsqueeze(2).to(hidden.dtype)) * -10000.0
            hidden = self.bert.encoder(hidden, attention_mask=bias)[0]
            total = (attention_mask.unsqueeze(1).to(hidden.dtype) @ hidden)[:, 0]
        return torch.nn.functional.normalize(total.float())  # the sum points where the mean does


class TextbookAttention(torch.nn.Module):
    """Self-attention as ONNX Runtime's optimizer expects it: a stated head count, and a division.

    Transformers' own infers the count and multiplies, and either keeps it from being fused.
    """

    def __init__(self, stock: torch.nn.Module) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, hidden: Tensor, attention_mask: Tensor, **_: object) -> tuple[Tensor, None]:
        stock = self.stock
        heads, width = stock.num_attention_heads, stock.attention_head_size
        query, key, value = (
            project(hidden).view(*hidden.shape[:2], heads, width).transpose(1, 2)
            for project in (stock.query, stock.key, stock.value)
        )
        scores = query @ key.transpose(2, 3) / width**0.5 + attention_mask
        mixed = (scores.softmax(-1) @ value).transpose(1, 2)
        return mixed.reshape(*mixed.shape[:2], heads * width), None
