"""preprocessor_config.json, against Transformers' PIL processors."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.errors import CheckpointError
from tests.tiny_vision import expected_inputs, picture

BIT = {"image_processor_type": "BitImageProcessor"}
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor"}
CROP = {"do_center_crop": True, "crop_size": {"height": 19, "width": 24}}
FILES = [
    {},
    {"size": 21, "resample": 0, "image_mean": 0.2, "image_std": [0.1, 0.2, 0.3]},
    {"size": [20, 31], "resample": 1, "do_rescale": False},
    {"size": {"height": 15, "width": 33}, "do_normalize": False, "rescale_factor": 0.01},
    {"size": {"shortest_edge": 21}, **CROP},
    {"size": {"shortest_edge": 23, "longest_edge": 34}, **CROP},
    {"size": {"max_height": 30, "max_width": 27}, **CROP},
    {"do_resize": False, **CROP},
    {"image_processor_type": "DeiTImageProcessor"},
    BIT,
    BIT | {"size": 30, "crop_size": 27},
    CONVNEXT,
    CONVNEXT | {"size": 29},
    CONVNEXT | {"size": {"shortest_edge": 29}, "crop_pct": 0.95, **CROP},
]


@pytest.mark.parametrize("file", FILES, ids=str)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.integers(7, 90), st.integers(7, 90))
def test_the_pixels_are_those_of_transformers(interface, file, width, height):
    image, ours = picture(0, width, height), interface(**file)
    steps = ours.signature.preprocessing
    wanted = expected_inputs(file, [image])[0].transpose(1, 2, 0)
    pixels = ours.item(image).reshape(*ours.grid, 3)
    np.testing.assert_allclose(pixels, (wanted - steps.shift) / steps.scale, atol=0.001)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({"image_processor_type": "SamImageProcessor"}, "'SamImageProcessor' is not supported"),
        ({"size": {"shortest_edge": 8}}, "differing sizes"),
        ({"do_resize": False}, "differing sizes"),
        ({"size": 10**6}, "size is 1000000; set it to a whole number from 1 to 4096"),
        ({"size": "224"}, "size is '224'"),
        ({"resample": 9}, "resample is 9"),
        ({"image_std": [1, 0, 1]}, "image_std is"),
        ({"image_mean": [0.5, 0.5]}, "a list of 3"),
        ({"do_pad": True}, "do_pad True is not supported"),
        (CONVNEXT | {"size": 224, "crop_pct": 0}, "crop_pct is 0"),
    ],
)
def test_a_fault_names_the_file_and_the_key(interface, file, message):
    with pytest.raises(CheckpointError, match=f"^preprocessor_config.json: .*{message}"):
        interface(**file)


_SCALARS = st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.just("x")
_SIDES = st.sampled_from(["height", "width", "shortest_edge", "longest_edge", "max_height"])
_VALUES = _SCALARS | st.lists(_SCALARS, max_size=3) | st.dictionaries(_SIDES, _SCALARS, max_size=2)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(FILES), st.sampled_from(sorted(set().union(*FILES))), _VALUES)
def test_any_value_works_or_is_refused(interface, file, key, value):
    with suppress(CheckpointError):
        ours = interface(**file | {key: value})
        assert ours.item(picture()).shape == (ours.item_size,)


def test_the_digest_follows_the_preprocessing_and_not_its_spelling(interface):
    assert interface(size=8).digest == interface(size={"width": 8, "height": 8}).digest
    assert interface(size=8).digest != interface(size=8, resample=3).digest
    assert interface(size=8).digest != interface(size=8, image_mean=0.4).digest
