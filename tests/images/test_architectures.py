"""ViT, DINOv2 and ResNet against Transformers."""

import os
import shutil
from functools import cache

import numpy as np
import pytest
import torch

import crosslane
from crosslane.architectures import build_vision
from crosslane.architectures.resampling import bicubic
from crosslane.checkpoints import open_checkpoint
from crosslane.engine.images.interface import ImageInterface
from crosslane.errors import CheckpointError, InputError
from tests.tiny_checkpoints import assert_close, cosines, edit_json
from tests.tiny_vision import FAMILIES, LABELS, REAL, expected, photographs, picture, table

IMAGES = [picture(seed, 40 + 9 * seed, 70 - 5 * seed) for seed in range(5)]


@cache
def oracle(model, is_real=False):
    return expected(model, photographs(3) if is_real else IMAGES)


@pytest.mark.parametrize(
    ("family", "head", "config"),
    [
        *((family, head, {}) for family in FAMILIES for head in ("plain", "classifier")),
        ("vit", "classifier", {"qkv_bias": False, "num_attention_heads": 4, "hidden_act": "silu"}),
        ("vit", "plain", {"image_size": [32, 40], "preprocessing": {"size": [32, 40]}}),
        ("dinov2", "plain", {"use_swiglu_ffn": True, "preprocessing": {"crop_size": [30, 65]}}),
        ("dinov2_with_registers", "classifier", {"use_swiglu_ffn": True, "image_size": 21}),
        ("resnet", "plain", {"layer_type": "basic", "downsample_in_first_stage": True}),
        ("resnet", "classifier", {"downsample_in_bottleneck": True, "hidden_act": "gelu"}),
    ],
    ids=str,
)
def test_the_definition(seeing, family, head, config):
    folder = seeing(family, head, **config)
    vectors, probabilities = oracle(folder)
    with crosslane.load(folder, "reference") as model:
        assert_close(model.embed(IMAGES), vectors)
        assert model.labels == (() if head == "plain" else LABELS)
        if model.labels:
            assert_close(table(model.classify(IMAGES)), probabilities)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_device(seeing, target, family):
    vectors, probabilities = oracle(seeing(family))
    with target.load(seeing(family)) as model:
        for count in (1, len(IMAGES)):
            found = model.embed(IMAGES[:count])
            assert cosines(found, vectors[:count]).min() > target.least_cosine
        found = table(model.classify(IMAGES, priority="offline"))
        np.testing.assert_allclose(found, probabilities, atol=target.score_tolerance)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="a GPU runs these for real")
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("family", ["vit", "dinov2_with_registers", "resnet"])
def test_the_gpus_kernels_in_the_interpreter(seeing, monkeypatch, family):
    from tests.backends.pretend_gpu import pretend  # imports Triton

    program, signature = build_vision(open_checkpoint(seeing(family), None))
    interface = ImageInterface(family, "fp16", signature)
    lane = pretend(monkeypatch, "fp16").compile(program, 2 * program.max_length)
    rows, (vectors, probabilities) = lane.run(interface.pack(IMAGES[:2])), oracle(seeing(family))
    assert cosines(rows[:, :64], vectors[:2]).min() > 0.9999
    found = interface.probabilities(interface.logits(rows))
    np.testing.assert_allclose(found, probabilities[:2], atol=0.02)


@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_real_checkpoints(hub_model, target, name):
    if target.precision == "int8":
        pytest.skip("int8 promises no bound for these models")
    if (target.device, target.precision) == ("cuda", "bf16"):
        pytest.skip("on a GPU these models need fp16, as docs/images.md says")
    vectors, probabilities = oracle(hub_model(name), is_real=True)
    least, tolerance = target.least_cosine, target.score_tolerance
    if (name, target.precision) == ("microsoft/resnet-50", "bf16"):
        least = 0.9995  # not the usual bound, as docs/images.md says
    with target.load(name) as model:
        assert cosines(model.embed(photographs(3)), vectors).min() > least
        if probabilities is not None:
            found = table(model.classify(photographs(3)))
            np.testing.assert_allclose(found, probabilities, atol=tolerance)
            assert (found.argmax(1) == probabilities.argmax(1)).all()


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(("old", "new"), [(37, (16, 16)), (4, (9, 3)), (1, (2, 2)), (5, (5, 1))])
def test_positions_are_resampled_as_pytorch_does(old, new, antialias):
    learned = np.random.default_rng(0).standard_normal((old, old, 2), np.float32)
    planes = torch.from_numpy(learned).permute(2, 0, 1)[None].contiguous()
    wanted = torch.nn.functional.interpolate(planes, new, mode="bicubic", antialias=antialias)
    assert_close(bicubic(learned, new, antialias), wanted[0].permute(1, 2, 0))


def test_a_model_with_one_channel_takes_colour_as_grey(seeing):
    grey = {"image_mean": [0.4], "image_std": [0.3]}
    folder = seeing("vit", "plain", num_channels=1, preprocessing=grey)
    vectors, _ = expected(folder, [image.convert("L") for image in IMAGES])
    with crosslane.load(folder, "reference") as model:
        assert_close(model.embed(IMAGES), vectors)


@pytest.fixture
def edited(seeing, tmp_path):
    def edit(family, **changes):
        folder = shutil.copytree(seeing(family), tmp_path / "model")
        edit_json(folder / "config.json", **changes)
        return folder

    return edit


def test_repeated_labels_are_told_apart(edited):
    folder = edited("vit", id2label={"0": "crane", "1": "owl", "2": "crane"})
    with crosslane.load(folder, "reference") as model:
        assert list(model.classify(IMAGES[:1])[0]) == ["crane", "owl", "crane (2)"]


def test_independent_labels_each_get_a_sigmoid(seeing, edited):
    folder = edited("vit", problem_type="multi_label_classification")
    with crosslane.load(folder, "reference") as model:
        found = table(model.classify(IMAGES))
    odds = found / (1 - found)
    assert_close(odds / odds.sum(1, keepdims=True), oracle(seeing("vit"))[1])


def test_a_regression_can_only_embed(edited):
    with crosslane.load(edited("vit", problem_type="regression"), "reference") as model:
        assert model.embed(IMAGES[:1]).shape == (1, 64)
        with pytest.raises(InputError, match="whose outputs are not probabilities"):
            model.classify(IMAGES)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("vit", {"num_channels": 4}, "num_channels 4 is not supported"),
        ("vit", {"patch_size": 64}, "patch_size is larger than the image"),
        ("vit", {"num_attention_heads": 5}, "must be a multiple"),
        ("vit", {"auto_map": {"AutoModel": "own.Model"}}, "its own code"),
        ("vit", {"model_type": "swin"}, "'swin' is not supported; .* resnet, vit"),
        ("dinov2", {"mlp_ratio": float("nan")}, "mlp_ratio is nan"),
        ("resnet", {"depths": [1]}, "must be equally long"),
        ("resnet", {"hidden_sizes": [32, "wide"]}, "a list of whole numbers"),
        ("resnet", {"layer_type": "basic"}, "the config implies"),
    ],
)
def test_a_bad_config_is_refused(edited, family, changes, message):
    with pytest.raises(CheckpointError, match=message):
        crosslane.load(edited(family, **changes), "reference")


def test_the_preprocessing_is_never_guessed(edited):
    ((folder := edited("vit")) / "preprocessor_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no preprocessor_config\.json"):
        crosslane.load(folder, "reference")
