"""Loading a tiny decoder for the tests of generation, and looking at its cache."""

from dataclasses import replace

import numpy as np

import crosslane
from crosslane.architectures import build_decoder
from crosslane.backends import open_backends
from crosslane.checkpoints import open_checkpoint
from tests.engine.watching import until


def load_endless(folder, device="cpu", pages=None, **options):
    """No token ends its text, so a test can count on a length. An eighth of `pages` is reserved."""
    if pages is not None:
        (backend,) = open_backends(device, "fp32", 1)
        options["cache"] = pages * backend.page_bytes(build_decoder(open_checkpoint(folder, None)))
    model = crosslane.load(folder, device, "fp32", 1, **options)
    model._generator.dialect = replace(model._generator.dialect, stop_ids=frozenset())
    return model


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def policy(model):
    return model._generator.loops.sequences


def until_pages_are_free(model):
    until(lambda: policy(model).pages.available == policy(model).pages.count)


def until_waiting(model, tokens):
    until(lambda: model.status().queued_tokens == tokens)
