"""What is read as an image, and what is refused."""

import io
import os
import pickle
import struct
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from crosslane.engine.images.sources import FORMATS, MAX_BYTES
from crosslane.errors import ImageError
from tests.tiny_vision import encoded, expected_inputs, picture

IMAGE = picture(0, 24, 16)
AS_IT_IS = {"size": [16, 24], "do_rescale": False, "do_normalize": False}


@pytest.fixture(scope="module")
def read(interface):
    return lambda source: interface(**AS_IT_IS).item(source, 7).reshape(16, 24, 3).astype(int)


def png_header(width, height):
    """A PNG that stops where its pixels would start."""
    header = b"IHDR" + struct.pack(">2I5B", width, height, 8, 0, 0, 0, 0)
    checksum = struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + checksum + b"\0\0\0\0IDAT"


@pytest.mark.parametrize("format_", FORMATS)
def test_every_kind_of_source_gives_the_same(read, tmp_path, format_):
    data, path = encoded(IMAGE, format_), tmp_path / "no suffix é"
    path.write_bytes(data)
    with Image.open(path) as opened:
        sources = opened, data, bytearray(data), memoryview(data), path, str(path)
        for found in [*map(read, sources)]:
            np.testing.assert_array_equal(found, opened.convert("RGB"))


def see_through(mode):
    image = IMAGE.convert(mode[:-1])
    image.putalpha(picture(1, 24, 16).convert("L"))
    return image


@pytest.mark.parametrize(
    "data",
    [
        *(encoded(IMAGE.convert(mode)) for mode in ("1", "L", "P")),
        *(encoded(see_through(mode)) for mode in ("RGBA", "LA")),
        encoded(IMAGE.quantize(8), transparency=3),
        encoded(IMAGE.quantize(8), "GIF", transparency=3),
        encoded(IMAGE.convert("CMYK"), "JPEG"),
    ],
    ids=["1", "L", "P", "RGBA", "LA", "P with alpha", "GIF with alpha", "CMYK"],
)
def test_other_modes_become_rgb_over_white(read, data):
    image = Image.open(io.BytesIO(data))
    white = np.full((16, 24, 3), 255.0)
    colour, alpha = np.split(np.asarray(image.convert("RGBA"), float), [3], axis=2)
    np.testing.assert_allclose(read(data), white + (colour - white) * alpha / 255, atol=0.51)
    if not image.has_transparency_data:  # older releases of Transformers drop alpha
        (wanted,) = expected_inputs(AS_IT_IS | {"do_convert_rgb": True}, [image])
        np.testing.assert_array_equal(read(data), wanted.transpose(1, 2, 0))


@pytest.mark.parametrize("format_", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled_and_not_clipped(read, format_):
    grey = IMAGE.convert("L")
    deep = Image.fromarray(np.asarray(grey, np.uint16) * 257)
    np.testing.assert_array_equal(read(encoded(deep, format_)), grey.convert("RGB"))


@pytest.mark.parametrize("format_", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_is_its_first_frame(read, format_):
    first, second = (picture(seed, 24, 16).quantize(16).convert("RGB") for seed in (0, 1))
    data = encoded(first, format_, save_all=True, append_images=[second], lossless=True)
    np.testing.assert_array_equal(read(data), first)


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_an_image_upright_once(read, format_, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = picture(0, *((16, 24) if orientation > 4 else (24, 16)))
    data = encoded(stored, format_, exif=exif)
    upright, opened = ImageOps.exif_transpose(Image.open(io.BytesIO(data))), io.BytesIO(data)
    assert upright.size == (24, 16)
    image = Image.open(opened)
    for source in (data, image, image, upright):
        np.testing.assert_array_equal(read(source), upright)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_broken_exif_is_ignored(read):
    np.testing.assert_array_equal(read(encoded(IMAGE, exif=b"Exif\0\0nonsense")), IMAGE)


def closed():
    with Image.open(io.BytesIO(encoded(IMAGE))) as image:
        pass
    image.fp = None
    return image


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is empty"),
        (b"a cat on a mat", "is not a JPEG, PNG, "),
        (encoded(IMAGE, "EPS"), "is not a JPEG, PNG, "),
        (Image.open(io.BytesIO(encoded(IMAGE, "EPS"))), "is in the format EPS, which is not read"),
        (encoded(IMAGE)[:-200], "is corrupt or cut off"),
        (encoded(IMAGE, "JPEG")[:-40], "is corrupt or cut off"),
        (png_header(8192, 8192), "is corrupt or cut off"),
        (png_header(8193, 8192), "is 8,193 x 8,192 pixels, and the limit is 67,108,864"),
        (png_header(10**4, 10**4), "is 10,000 x 10,000 pixels, and the limit"),
        (png_header(10**6, 10**6), "has more than the limit of 67,108,864 pixels"),
        (png_header(1, 101), "is 1 x 101 pixels, and a side may be at most 100 times"),
        (Image.new("RGB", (0, 0)), "has no pixels"),
        (IMAGE.convert("F"), "has 32-bit samples"),
        (closed(), "was closed before it was read"),
        (None, "is None; pass a path"),
        (np.asarray(IMAGE), "is of type ndarray; .*fromarray"),
        ("a cat on a mat", r"\(a cat on a mat\) is not a file that exists; .* a string is a path"),
        ("a\0\n" * 10**5, r"\('.{,400}'\) is not a file that exists"),
        ("https://images.invalid/a.png", r"\(https://images.invalid/a.png\) is a URL"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_index(read, source, message):
    with pytest.raises(ImageError, match=f"^image 7 {message}") as caught:
        read(source)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_bad_file_is_refused_by_its_name(read, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "cut.png").write_bytes(encoded(IMAGE)[:99])
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    for name, message in {
        "": "is a folder",
        "pipe": "is not a regular file",
        "gone.png": "is not a file that exists",
        "cut.png": "is corrupt or cut off",
        "huge.png": "has 268,435,457 bytes",
    }.items():
        with pytest.raises(ImageError) as caught:
            read(tmp_path / name)
        assert str(caught.value).startswith(f"image 7 ({tmp_path / name}) {message}")


def test_pixels_are_counted_from_the_header(interface):
    counts = map(interface().pixel_count, [png_header(300, 200), png_header(9000, 9000), b"no"])
    assert list(counts) == [60_000, 0, 0]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from([encoded(IMAGE, each) for each in FORMATS]), st.data())
def test_a_damaged_file_is_read_or_refused(read, whole, data):
    damaged = bytearray(whole[: data.draw(st.sampled_from([len(whole), len(whole) // 2]))])
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with warnings.catch_warnings(action="ignore"):
        try:
            outcome = read(damaged).shape
        except ImageError as error:
            outcome = error.index
    assert outcome in ((16, 24, 3), 7)
