"""Decodes an image file as a viewer shows it."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from advhub import InputError
from advhub_plugins.datasets.paths import describe_dangling_link

ImageSource = Path | IO[bytes]

_MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF", "JPEG2000", "QOI")
_HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
# Files with these suffixes count as images, so that they are refused by name instead of being skipped.
_UNSUPPORTED_SUFFIXES = {
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"),
    *(".jxl", ".psd", ".svg", ".dcm", ".exr", ".hdr", ".nii"),
}
_NON_IMAGE_PILLOW_FORMATS = {"HDF5", "PDF", "MPEG", "EPS", "BUFR", "GRIB", "ICO"}
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow's plugins raise for malformed files and metadata.
_PILLOW_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    SyntaxError,
    LookupError,
    TypeError,
    RuntimeError,
    struct.error,
    Image.DecompressionBombError,
)
_WHITE_IS_ZERO = 0  # a TIFF photometric interpretation
_SIGNED_INTEGER = 2  # a TIFF sample format


@cache
def _list_formats() -> list[str]:
    if find_spec("pillow_heif"):
        import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@cache
def get_image_suffixes() -> frozenset[str]:
    """Return the lower-case suffixes of all image formats, whether or not they can be decoded."""
    extensions = Image.registered_extensions()
    suffixes = {suffix for suffix, name in extensions.items() if name not in _NON_IMAGE_PILLOW_FORMATS}
    return frozenset(suffixes | _HEIF_SUFFIXES | _UNSUPPORTED_SUFFIXES)


def has_image_header(path: Path) -> bool:
    """Return whether the file at `path` starts like an image in a supported format."""
    with suppress(*_PILLOW_ERRORS), Image.open(path, formats=_list_formats()):
        return True
    return False


def _describe_tiff_layout(file: IO[bytes], header: bytes) -> str:
    with suppress(*_PILLOW_ERRORS):
        tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(tags.next)
        tags.load(file)
        bits = tags[TiffImagePlugin.BITSPERSAMPLE][0] if TiffImagePlugin.BITSPERSAMPLE in tags else 1
        return f" ({tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)} channels of {bits} bits)"
    return ""


def _explain_unidentified_image(source: ImageSource) -> str:
    suffix = source.suffix.lower() if isinstance(source, Path) else ""
    with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
        file.seek(0)
        header = file.read(8)
        if not header:
            return "the file is empty"
        if header.startswith(tuple(TiffImagePlugin.PREFIXES)):
            layout = _describe_tiff_layout(file, header)
            return f"this TIFF's sample layout{layout} is not supported. Save it as 8-bit gray or RGB"
    if suffix in _HEIF_SUFFIXES and "HEIF" not in _list_formats():
        return "HEIC needs another package. Run: pip install 'advhub[heic]'"
    return f"its content is in none of the supported formats: {', '.join(_list_formats())}"


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    if isinstance(source, Path):
        if source.suffix.lower() in _UNSUPPORTED_SUFFIXES:  # Pillow would open a raw file's thumbnail
            raise InputError(f"the {source.suffix} format is not supported. Convert it to PNG")
        if source.is_symlink() and not source.exists():
            raise InputError(f"it {describe_dangling_link(source)}")
    try:
        with Image.open(source, formats=_list_formats()) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise ValueError(f"it has {image.width * image.height:,} pixels, more than {_MAX_PIXELS:,}")
            yield image
    except UnidentifiedImageError:
        raise InputError(_explain_unidentified_image(source)) from None
    except _PILLOW_ERRORS as error:
        raise InputError(str(error)) from None


def _get_transposition(image: Image.Image) -> Image.Transpose | None:
    """Read the orientation alone. `exif_transpose` rewrites all tags, and fails on one of a wrong type."""
    with suppress(*_PILLOW_ERRORS):  # viewers ignore EXIF data that they cannot parse
        return _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def decode_image(source: ImageSource) -> Tensor:
    """Decode an image, and apply its EXIF orientation.

    Args:
        source: A path or a binary file.

    Returns:
        A uint8 CHW image, with one channel if the file is grayscale.

    Raises:
        InputError: The file cannot be decoded. The message does not contain its name.
    """
    with _open_image(source) as image:
        image.load()  # it applies and removes the orientation of a TIFF
        converted = convert_to_8_bit(image)
        transposition = _get_transposition(image)
        pixels = np.array(converted if transposition is None else converted.transpose(transposition))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def describe_image(source: ImageSource) -> str:
    """Describe an image's format, and the conversions that decoding applies.

    Args:
        source: A path or a binary file.

    Returns:
        One short line.

    Raises:
        InputError: The file cannot be opened.
    """
    with _open_image(source) as image:
        parts = [f"{image.format} {image.mode} {image.height}×{image.width}"]
        if _get_transposition(image) is not None:
            parts.append("rotated by EXIF")
        if image.has_transparency_data:
            parts.append("on white")
        return " ".join(parts)


def _get_white_level(image: Image.Image) -> int:
    """Return the sample value of full intensity in a grayscale image of more than 8 bits."""
    if image.mode == "F":
        return 1
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits: int = image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0]
        if bits <= 16:
            is_signed = _SIGNED_INTEGER in image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, ())
            return (1 << (bits - 1 if is_signed else bits)) - 1
    # 32-bit integers have no conventional range. Pillow converts them as 8-bit values.
    return 255 if image.mode == "I" and image.format not in ("PNG", "PPM") else 65535


def _rescale_to_8_bit(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    white_level = _get_white_level(image)
    if not 0 <= values.min() <= values.max() <= white_level:
        raise InputError(
            f"its {values.dtype.name} values run from {values.min()} to {values.max()}, outside 0 to "
            f"{white_level}. Save it with unsigned 8-bit or 16-bit samples"
        )
    intensities = values / white_level
    # Pillow inverts WhiteIsZero images only up to 8 bits.
    if getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        intensities = 1 - intensities
    return Image.fromarray((intensities * 255).round().astype(np.uint8))


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit grayscale or RGB, with transparent areas on white.

    Args:
        image: An image in any mode.

    Returns:
        An image in the mode `L` or `RGB`.

    Raises:
        InputError: The samples exceed the range that their type implies.
    """
    if image.mode.startswith(("I", "F")):
        return _rescale_to_8_bit(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that is not one for CMYK
            profile = io.BytesIO(image.info["icc_profile"])
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
