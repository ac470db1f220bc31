from base64 import b64encode, encodebytes, urlsafe_b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.engine.images.sources import FORMATS
from crosslane.jobs.signatures import HEAD_BYTES, from_base64, is_a_base64_image, starts_an_image
from tests.tiny_vision import encoded, picture

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("format_", FORMATS)
def test_every_format_that_is_read_is_known(format_):
    file = encoded(picture(0, 8, 8), format_)
    assert starts_an_image(file[:HEAD_BYTES])
    assert is_a_base64_image(text := b64encode(file).decode())
    assert is_a_base64_image(f"data:image/x;charset=utf-8;base64,{text}")
    assert not is_a_base64_image(f"{text}, a picture")


@quick
@given(
    st.sampled_from(["", "BM", "GIF89a", "II", "MM", "P6", "data:image/png;base64,"]),
    st.text(st.characters(exclude_categories=["C"])),
)
def test_a_text_is_no_image(start, rest):
    assert not starts_an_image((start + rest).encode())
    assert not is_a_base64_image(start + rest)


@quick
@given(st.binary(max_size=200), st.sampled_from([b64encode, encodebytes, urlsafe_b64encode]))
def test_every_spelling_of_base64(data, encode):
    text = encode(data).decode()
    assert from_base64(text) == from_base64(text.rstrip("=\n")) == data
    with pytest.raises(ValueError, match="base64"):
        from_base64(f"!{text}")
