"""Image files against Pillow, tifffile and the TIFF specification."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

import advhub
from advhub_plugins.datasets.image_decoding import decode_image
from dataset_helpers import make_pixels

ORIENTATION_TAG = 0x0112
RGB_IMAGE = Image.fromarray(make_pixels(1, (4, 8, 3))[0]).resize((32, 16), Image.Resampling.BICUBIC)


def save_and_decode(image, path, **options):
    image.save(path, **options)
    return decode_image(path).permute(1, 2, 0).numpy()


def make_exif(orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif.tobytes()


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.fromarray(np.uint16([[0, 257 * 100, 65535]])), "png", [0, 100, 255]),
        (Image.fromarray(np.uint16([[0, 257 * 100, 65535]])), "pgm", [0, 100, 255]),
        (Image.fromarray(np.int32([[0, 100, 255]])), "tif", [0, 100, 255]),
        (Image.fromarray(np.float32([[0, 0.2, 1]])), "tif", [0, 51, 255]),
        (Image.new("RGBA", (1, 1), (9, 9, 9, 0)), "png", [255, 255, 255]),
        (Image.new("RGB", (1, 1), "red").quantize(), "gif", [255, 0, 0]),
        (Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "tif", [0, 255, 255]),
        (Image.new("RGB", (1, 1), (1, 2, 3)), "j2k", [1, 2, 3]),
    ],
)
def test_decode_image_converts_every_mode_to_8_bits(tmp_path, image, suffix, expected):
    assert save_and_decode(image, tmp_path / f"a.{suffix}").ravel().tolist() == expected


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["HEIC", "webp", "png", "tiff", "jpeg"])
def test_decode_image_matches_exif_transpose(tmp_path, suffix, orientation):
    if suffix == "HEIC":
        pytest.importorskip("pillow_heif").register_heif_opener()
    path = tmp_path / f"a.{suffix}"
    actual = save_and_decode(RGB_IMAGE, path, exif=make_exif(orientation))
    assert actual.shape[:2] == ((16, 32) if orientation < 5 else (32, 16))
    with Image.open(path) as image:
        np.testing.assert_array_equal(actual, ImageOps.exif_transpose(image))


@pytest.mark.parametrize("entry", [(0x11A, 2, 3, b"72\0\0"), (0x128, 2, 2, b"2\0\0\0")])
def test_decode_image_ignores_exif_tags_of_the_wrong_type(tmp_path, entry):
    entries = struct.pack("<HHI4s", ORIENTATION_TAG, 3, 1, b"\6\0\0\0") + struct.pack("<HHI4s", *entry)
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4)
    expected = np.rot90(save_and_decode(RGB_IMAGE, tmp_path / "a.jpg"), -1)
    np.testing.assert_array_equal(save_and_decode(RGB_IMAGE, tmp_path / "b.jpg", exif=exif), expected)


@pytest.mark.parametrize(
    "metadata",
    [
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
        {"icc_profile": b"not a profile"},
        {"exif": b"Exif\0\0not a directory"},
        {"exif": b"Exif\0\0II*\0\x08\0\0\0\1\0" + struct.pack("<HHII", ORIENTATION_TAG, 3, 0, 0) + bytes(4)},
    ],
)
def test_decode_image_ignores_unusable_metadata(tmp_path, metadata):
    actual = save_and_decode(RGB_IMAGE.convert("CMYK"), tmp_path / "a.jpg", **metadata)
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(actual, image.convert("RGB"))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(("dtype", "white_level"), [("u1", 255), ("u2", 65535), ("f4", 1)])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_decode_image_matches_tifffile(tmp_path, photometric, dtype, white_level, byte_order, compression):
    tifffile = pytest.importorskip("tifffile")
    path = tmp_path / "a.tif"
    samples = (np.array([[0, 0.2, 1]]) * white_level).astype(dtype)
    tifffile.imwrite(path, samples, photometric=photometric, byteorder=byte_order, compression=compression)
    intensities = tifffile.imread(path) / white_level
    expected = 1 - intensities if photometric == "miniswhite" else intensities
    np.testing.assert_array_equal(decode_image(path)[0], (expected * 255).round())


def test_decode_image_scales_a_12_bit_tiff(tmp_path):
    strip = bytes.fromhex("fff000333800")  # 4095, 0, 819 and 2048
    tags = {256: 4, 257: 1, 258: 12, 259: 1, 262: 1, 273: 122, 277: 1, 278: 1, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(b"II*\0\x08\0\0\0\x09\0" + entries + bytes(4) + strip)
    assert decode_image(tmp_path / "a.tif").ravel().tolist() == [255, 0, 51, 128]


@pytest.mark.parametrize(
    ("samples", "message"),
    [(np.ones((8, 8, 12), "u2"), "12 channels of 16 bits"), (np.int32([[0, 4095]]), "from 0 to 4095")],
)
def test_decode_image_names_an_unsupported_tiff_layout(tmp_path, samples, message):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="minisblack", planarconfig="contig")
    with pytest.raises(advhub.InputError, match=message):
        decode_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.png", b"", "is empty"),
        ("a.jpg", b"<html>", "supported formats"),
        ("a.DNG", b"II*\0", "DNG format"),
    ],
)
def test_decode_image_names_why_a_file_is_unreadable(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(advhub.InputError, match=message):
        decode_image(tmp_path / name)
