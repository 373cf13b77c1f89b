"""Decodes images to upright 8-bit BGR. Pillow alone determines size, orientation and pixels."""

import io
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from ..errors import ImageError
from ..geometry.letterbox import compute_fitted_size, compute_scaled_size, get_reduction_factor
from .pixel_scaling import LEGACY_PIXEL_SCALING, PIXEL_SCALING, STRIP_PIXELS, convert_to_bgr8

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jp2", ".avif"}
    | {".ppm", ".pgm", ".gif", ".apng", ".heic", ".heif"}
)
MAX_PIXELS = 150_000_000
ImageSource = str | Path | bytes | Image.Image
_JPEG_FORMATS = ("JPEG", "MPO")
_SEQUENCE_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")  # an MPO's other frames are previews
_SUBFILE_TYPE_TAG, _OVERVIEW_OR_MASK = 254, 0b101  # TIFF's NewSubfileType
_WHITE_IS_ZERO = 0  # TIFF's PhotometricInterpretation
_JPEG_SCAN_MARKERS = (b"\xff\xc4", b"\xff\xda")  # Huffman table, start of scan
_END_OF_JPEG = b"\xff\xd9"
# A truncated JPEG is usable if it lacks at most one row of blocks, or this fraction of its rows.
_JPEG_BLOCK_ROWS, _MAX_MISSING_FRACTION = 16, 0.05
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DEEP_COLOUR = re.compile("RGB[AX]?;16[BLN]")
_SWAPPED_BYTE_ORDER = dict(B="L", L="B", N="B" if sys.byteorder == "little" else "L")
_DEEP_GREY_ALPHA = "LA;16B"
_DEEP_RAW_MODE = re.compile(f"{_DEEP_COLOUR.pattern}|{_DEEP_GREY_ALPHA}|[RGBA];16[BLN]")
# Pillow warns from 89 megapixels on; MAX_PIXELS is the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def validate_pixel_count(height: int, width: int, name: object) -> None:
    """Raises ImageError, naming the source `name`, if the image exceeds MAX_PIXELS."""
    if height * width > MAX_PIXELS:
        raise ImageError(f"{name}: {width}x{height} is past the limit of {MAX_PIXELS:,} pixels")


def read_image(
    source: ImageSource,
    long_side: int | None = None,
    scale: float | None = None,
    *,
    pixel_scaling: int = PIXEL_SCALING,
    on_truncated: Callable[[str], object] | None = None,
) -> tuple[np.ndarray, tuple[int, int]]:
    """Decodes a file, its bytes, or a Pillow image. Raises ImageError if that is impossible.

    Args:
        long_side, scale: the sizes that the caller will `resize` to, in pixels and as a factor. A
            JPEG is decoded at a half, quarter or eighth if `resize` would reduce it so for both.
        pixel_scaling: the version of the conversion from 16-bit and transparent images.
        on_truncated: called with a message if a JPEG lacks its last bytes but is usable.

    Returns:
        The upright (rows, columns, 3) uint8 BGR pixels, and the full (height, width).
    """
    with _open_image(source) as (image, name, data):
        width, height = image.size
        if image is not source and image.format in _JPEG_FORMATS:
            shape = (height, width)
            sizes = [compute_fitted_size(*shape, long_side)] if long_side else []
            sizes += [compute_scaled_size(shape, scale)] if scale else []
            factor = min((get_reduction_factor(shape, size) for size in sizes), default=1)
            _request_reduced_decoding(image, factor)
        is_reduced = image.size != (width, height)
        if image.format in _JPEG_FORMATS and data:
            image, is_truncated = _load_jpeg(image, data)
            if is_truncated and on_truncated:
                on_truncated(f"{name}: the JPEG lacks its last bytes; the decoded part is used")
        pixels, orientation = _decode_frame(image, name, data, pixel_scaling)
    if not is_reduced:
        return pixels, (pixels.shape[0], pixels.shape[1])
    return pixels, (width, height) if orientation > 4 else (height, width)


def count_image_frames(source: str | Path | bytes) -> int:
    """Returns how many frames `iter_image_frames` yields, without decoding; 1 if unreadable."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    # read_image reports the error.
    with suppress(Exception), Image.open(file, formats=_SEQUENCE_FORMATS) as image:
        return len(_list_frame_indices(image))
    return 1


def iter_image_frames(
    source: str | Path | bytes, pixel_scaling: int = PIXEL_SCALING
) -> Iterator[tuple[np.ndarray, float | None]]:
    """Decodes each frame of an animation or page of a TIFF. Raises ImageError at a damaged one.

    Yields:
        The upright (height, width, 3) uint8 BGR pixels, and the frame's duration in seconds or
        None. The pages of a TIFF may differ in size.
    """
    with _open_image(source) as (image, name, data):
        for index in _list_frame_indices(image):
            image.seek(index)
            _validate_frame(image, name)
            pixels, _ = _decode_frame(image, name, data, pixel_scaling)
            yield pixels, image.info.get("duration", 0) / 1000 or None


def convert_to_bgr(image: np.ndarray, pixel_scaling: int = PIXEL_SCALING) -> np.ndarray:
    """Converts a BGR, BGRA or grey array of uint8 or uint16 to (height, width, 3) uint8 BGR."""
    channels = image.shape[2] if image.ndim == 3 else 1
    is_image = image.ndim in (2, 3) and channels in (1, 3, 4) and image.size
    if not is_image or image.dtype.kind != "u" or image.itemsize > 2:
        raise ImageError(
            f"An array of {image.dtype} with shape {image.shape} is not an image: expected "
            "(height, width, 3) BGR, (height, width) grey or BGRA, as uint8 or uint16"
        )
    validate_pixel_count(image.shape[0], image.shape[1], "The array")
    if channels == 1:
        return convert_to_bgr8(image.reshape(image.shape[:2]), None, pixel_scaling)
    alpha = (image[..., 3] >> 8 * (image.itemsize - 1)).astype(np.uint8) if channels == 4 else None
    return convert_to_bgr8(image[..., :3], alpha, pixel_scaling)


@contextmanager
def _open_image(source: ImageSource) -> Iterator[tuple[Image.Image, object, bytes]]:
    """Yields the image, its name and its file's bytes, and turns decoder errors into ImageError."""
    name = source if isinstance(source, str | Path) else "The image"
    data = b""
    try:
        if isinstance(source, Image.Image):
            image, data = _reopen_if_lossy(source)
        else:
            data = source if isinstance(source, bytes) else Path(source).read_bytes()
            image = Image.open(io.BytesIO(data))
        _validate_frame(image, name)
        yield image, name, data
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"{name}: past the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ImageError(f"{name}: {_describe_unidentified_file(name, data)}") from None
    except Exception as error:  # the decoders' errors share no narrower base class
        raise ImageError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _reopen_if_lossy(image: Any) -> tuple[Image.Image, bytes]:
    """Returns a Pillow image's file bytes, while it is not loaded and `load` could lose data."""
    is_unloaded = getattr(image, "tile", None) and image.fp
    if not is_unloaded or not (image.format in _JPEG_FORMATS or _get_deep_raw_mode(image)):
        return image, b""
    image.fp.seek(0)
    data = image.fp.read()
    # 16-bit colour is decoded from a copy, so that a second call gives the same result.
    return _reopen_frame(data, image.tell()) if _get_deep_raw_mode(image) else image, data


def _reopen_frame(data: bytes, index: int) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    image.seek(index)
    return image


def _validate_frame(image: Image.Image, name: object) -> None:
    validate_pixel_count(image.height, image.width, name)
    if image.format == "EPS":  # Pillow would run Ghostscript on it
        raise Image.UnidentifiedImageError
    if reason := _describe_unsupported_samples(getattr(image, "tag_v2", {})):
        raise ImageError(f"{name}: {reason}")


def _list_frame_indices(image: Any) -> list[int]:
    if image.format not in _SEQUENCE_FORMATS:
        return [0]
    # An APNG's default image, for viewers that cannot animate, is not part of the animation.
    indices = range(bool(image.info.get("default_image")), image.n_frames)
    if image.format != "TIFF":
        return list(indices)
    pages = [0]
    for index in indices[1:]:
        image.seek(index)
        if not image.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & _OVERVIEW_OR_MASK:
            pages.append(index)
    return pages


def _request_reduced_decoding(image: Image.Image, max_factor: int) -> None:
    """Has the JPEG decoder average blocks of up to `max_factor`, where `resize` would do so."""
    if max_factor > 1:
        width, height = image.size
        # Mirroring an axis would move its partial block to the start, and shift all the others.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        mirrored = width * (orientation in (2, 3, 7, 8)), height * (orientation in (3, 4, 6, 7))
        factor = min(math.gcd(max_factor, *mirrored), width, height)
        image.draft(None, (width // factor, height // factor))


def _complete_jpeg(data: bytes) -> bytes:
    """Appends the end marker, in place of a progressive scan's header if that is truncated."""
    start = max(map(data.rfind, _JPEG_SCAN_MARKERS))
    end = start + 2 + max(int.from_bytes(data[start + 2 : start + 4]), 2)
    return (data[:start] if end > len(data) else data) + _END_OF_JPEG


def _load_jpeg(image: Image.Image, data: bytes) -> tuple[Image.Image, bool]:
    """Returns the loaded image, and whether it is truncated. Raises if too much is missing."""
    try:
        image.load()
        return image, False
    except OSError:
        # Unlike Pillow's LOAD_TRUNCATED_IMAGES, an end marker does not affect other threads.
        completed = Image.open(io.BytesIO(_complete_jpeg(data)))
        full_height = completed.height
        factor = 1 << (-(-max(completed.size) // max(image.size)) - 1).bit_length()
        completed.draft(None, (completed.width // factor, completed.height // factor))
        max_missing = max(_JPEG_BLOCK_ROWS / full_height, _MAX_MISSING_FRACTION)
        row_count = min(int(max_missing * completed.height) + 1, completed.height)
        box = (0, completed.height - row_count, completed.width, completed.height)
        # libjpeg fills missing blocks with 128, which is 127 in inverted CMYK.
        if np.isin(np.asarray(completed.crop(box)), (127, 128)).all():
            raise
        return completed, True


def _decode_frame(
    image: Image.Image, name: object, data: bytes, pixel_scaling: int
) -> tuple[np.ndarray, int]:
    """Returns the current frame as upright uint8 BGR, and its EXIF orientation."""
    is_legacy = pixel_scaling == LEGACY_PIXEL_SCALING
    deep_raw_mode = _get_deep_raw_mode(image)  # loading clears it
    orientation, upright = _load_upright(image)
    alpha = _get_alpha(upright) if _has_alpha(image) else None
    if image.mode.startswith(("I", "F")):
        samples = np.asarray(upright)
        if image.mode == "F" or samples.min() < 0 or samples.max() >= 2**16:
            raise ImageError(f"{name}: {_describe_unsupported_samples({}, samples.dtype.name)}")
        samples = samples.astype(np.uint16)
        photometric = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION)
        if photometric == _WHITE_IS_ZERO and not is_legacy:  # Pillow inverts only 8-bit samples
            samples = ~samples
    else:
        samples = _copy_bgr_samples(upright)
    if deep_raw_mode and data and (not is_legacy or _DEEP_COLOUR.fullmatch(deep_raw_mode)):
        samples = samples.astype(np.uint16) << 8 | _decode_low_bytes(data, image.tell())
    return convert_to_bgr8(samples, alpha, pixel_scaling), orientation


def _load_upright(image: Image.Image) -> tuple[int, Image.Image]:
    """Returns the EXIF orientation, and the image with it applied."""
    image.load()  # this already rotates a TIFF or a HEIC, and clears its orientation tag
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation not in _TRANSPOSE_BY_ORIENTATION:
        return 1, image
    return orientation, image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])


def _has_alpha(image: Image.Image) -> bool:
    # Pillow takes a TIFF's undeclared fourth band for alpha, though it may be near-infrared.
    tags = getattr(image, "tag_v2", None)
    return image.has_transparency_data and (tags is None or TiffImagePlugin.EXTRASAMPLES in tags)


def _get_alpha(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):
        return (np.asarray(image) != image.info["transparency"]) * np.uint8(255)
    return np.asarray((image if image.mode == "RGBA" else image.convert("RGBA")).getchannel("A"))


def _copy_bgr_samples(image: Image.Image) -> np.ndarray:
    pixels = np.empty((image.height, image.width * 3), np.uint8)
    rows = STRIP_PIXELS // image.width + 1
    for top in range(0, image.height, rows):  # in strips, since each step makes a copy
        box = (0, top, image.width, min(top + rows, image.height))
        strip = image.crop(box) if rows < image.height else image
        if strip.mode not in ("RGB", "RGBA") and strip.has_transparency_data:
            strip = strip.convert("RGBA")  # Pillow warns on a direct conversion to RGB
        strip = strip if strip.mode == "RGB" else strip.convert("RGB")
        pixels[top : top + rows].ravel()[:] = np.frombuffer(strip.tobytes("raw", "BGR"), np.uint8)
    return pixels.reshape(image.height, image.width, 3)


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _get_deep_raw_mode(image: Image.Image) -> str | None:
    """Returns the raw mode of an unloaded image whose 16-bit samples Pillow truncates to 8."""
    modes = map(_get_raw_mode, getattr(image, "tile", ()))
    return next(filter(_DEEP_RAW_MODE.fullmatch, modes), None)


def _decode_low_bytes(data: bytes, frame_index: int) -> np.ndarray:
    """Decodes the low bytes of 16-bit colour, which Pillow drops, by swapping the byte order."""
    image: Any = _reopen_frame(data, frame_index)
    is_grey = _get_deep_raw_mode(image) == _DEEP_GREY_ALPHA
    for index, tile in enumerate(image.tile):
        mode = _get_raw_mode(tile)
        mode = "RGBA" if is_grey else mode[:-1] + _SWAPPED_BYTE_ORDER[mode[-1]]
        args = mode if isinstance(tile.args, str) else (mode, *tile.args[1:])
        image.tile[index] = tile._replace(args=args)
    samples = _copy_bgr_samples(_load_upright(image)[1])
    return samples[..., 1:2] if is_grey else samples  # read as RGBA, green is grey's low byte


def _describe_unsupported_samples(tags: Any, sample_type: str | None = None) -> str | None:
    """Returns why these TIFF tags or this `sample_type` are unsupported; None if supported."""
    if (bands := tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)) > 4:
        return f"it has {bands} bands; save the three that show the objects as an RGB image"
    if sample_type or 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()):
        sample_type = sample_type or "floating-point"
        return f"its samples are {sample_type}; scale them to unsigned 8 or 16 bits"
    return None


def _describe_unidentified_file(name: object, data: bytes) -> str:
    if os.path.splitext(str(name))[1].lower() in (".heic", ".heif") and "HEIF" not in Image.OPEN:
        return 'HEIC needs the heic extra: run `pip install ".[heic]"` or `pip install pillow-heif`'
    with suppress(Exception):
        tags, file = TiffImagePlugin.ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        bands, bits = tags[TiffImagePlugin.SAMPLESPERPIXEL], tags[TiffImagePlugin.BITSPERSAMPLE]
        return (
            _describe_unsupported_samples(tags)
            or f"a TIFF with {bands} bands of {bits[0]}-bit samples"
        )
    if data[:4] in TiffImagePlugin.PREFIXES:
        return "a truncated or damaged TIFF"
    return "not an image in a known format" if data else "the file is empty"
