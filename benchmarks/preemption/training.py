"""An ordinary fine-tuning loop for BERT-base. It knows nothing of crosslane."""

import time
from copy import deepcopy
from importlib import import_module

import torch
from transformers import BertConfig, BertForSequenceClassification

_BATCHES = 64
_TOY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 1000}


class Trainer:
    """Each public method is one request. On the CPU it trains a toy, for a dry run."""

    def open(self, device: str, compiled: bool) -> None:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # which is slow, and no use
        torch.set_num_threads(1)
        self._device, self._compiled = device, compiled
        if compiled:
            import_module("torch._inductor.compile_fx")

    def load(self) -> None:
        on_gpu = self._device == "cuda"
        config = BertConfig() if on_gpu else BertConfig(intermediate_size=256, **_TOY)
        sequences, length = (128, 128) if on_gpu else (4, 32)
        torch.manual_seed(0)
        with torch.device(self._device):
            self._model = BertForSequenceClassification(config).train()
            self._ids = torch.randint(1, config.vocab_size, (_BATCHES, sequences, length))
            self._labels = torch.randint(config.num_labels, (_BATCHES, sequences))
        self._initial = deepcopy(self._model.state_dict())
        if self._compiled:  # The layers share one compilation, where the whole would take minutes.
            for layer in self._model.bert.encoder.layer:
                layer.compile(dynamic=False)
        self.train(until=0.0)

    def train(self, until: float) -> tuple[float, list[float], list[float]]:
        """From the same start each time. Returns when it began, and each step's end and loss."""
        model, began = self._model, time.monotonic()
        model.load_state_dict(self._initial)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
        torch.manual_seed(1)
        ends, losses, in_flight = [], [], []

        def finish(leaving: int) -> None:
            while len(in_flight) > leaving:
                in_flight.pop(0).synchronize()
                ends.append(time.monotonic())

        while len(losses) < 3 or time.monotonic() < until:
            batch = len(losses) % _BATCHES
            with torch.autocast(self._device, torch.bfloat16):
                loss = model(input_ids=self._ids[batch], labels=self._labels[batch]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            in_flight.append(getattr(torch, self._device).Event())
            in_flight[-1].record()
            finish(leaving=1)  # so that the GPU always has the next step
        finish(leaving=0)
        return began, ends, torch.stack(losses).tolist()
