"""Converts between PIL images and plain values. Pillow is imported only to build an image."""

import sys
from contextlib import suppress
from numbers import Integral, Rational
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from tqasync.errors import ConfigError, SchemaError

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION = 0x0112  # EXIF's tag


class ImageParts(NamedTuple):
    """An image as plain values. Blobs store them in this order."""

    mode: str
    width: int
    height: int
    pixels: bytes | memoryview
    palette_mode: str | None
    palette: bytes
    info: dict[Any, Any]
    format: str | None


def is_image(value: object) -> TypeGuard["Image"]:
    """Whether a value is a plain or an opened PIL image. A user's subclass may hold more."""
    images, files = sys.modules.get("PIL.Image"), sys.modules.get("PIL.ImageFile")
    return type(value) is getattr(images, "Image", None) or isinstance(
        value, getattr(files, "ImageFile", ())
    )


def least_image_bytes(image: "Image") -> int:
    """A lower bound on the bytes of an image's pixels, found without loading them."""
    pixels = image.width * image.height
    return pixels // 8 if image.mode == "1" else pixels * len(image.getbands())


def has_other_frames(image: "Image") -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except (OSError, ValueError):  # its file is closed, so they are lost already
        return False


def parts_of(image: "Image") -> ImageParts:
    """Take an image apart. Of a file with several frames, this is the current one."""
    try:
        pixels = image.tobytes()  # first, since loading may change the size, the mode and `info`
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's plugins has its own
        raise SchemaError(
            f"holds an image that cannot be loaded ({error!r:.200}): "
            "if its file is intact, call load() before closing that"
        ) from error
    palette_mode = image.palette.mode if image.palette and image.mode in ("P", "PA") else None
    palette = bytes(image.getpalette(palette_mode) or ()) if palette_mode else b""
    return ImageParts(
        image.mode, *image.size, pixels, palette_mode, palette, _info_of(image), image.format
    )


def image_of(parts: ImageParts) -> "Image":
    """Build the image that `parts_of` took apart."""
    try:
        from PIL import Image
    except ImportError:
        raise ConfigError("holds images, which need Pillow: pip install pillow") from None
    if (parts.width + 7) // 8 * parts.height > len(parts.pixels):  # before memory is taken for them
        raise ValueError("an image has fewer bytes than its pixels need")
    image = Image.new(parts.mode, (parts.width, parts.height), None)  # which is not cleared first
    if parts.width and parts.height:
        image.frombytes(parts.pixels)
    if parts.palette_mode:
        image.putpalette(parts.palette, parts.palette_mode)
    image.info, image.format = dict(parts.info), parts.format
    return image


def _info_of(image: "Image") -> dict[Any, Any]:
    """An image's `info` in plain types, with an orientation that only `getexif` knew of."""
    from PIL import Image

    bare = Image.Image()
    bare.info = {key: _plain(value) for key, value in image.info.items()}
    with suppress(Exception):  # damaged EXIF stays as it is, and its pixels are good
        exif = image.getexif()
        if exif.get(_ORIENTATION) != bare.getexif().get(_ORIENTATION):
            bare.info["exif"] = exif.tobytes()
    return bare.info


def _plain(value: Any) -> Any:
    """Pillow's own strings, enums and fractions, such as a JPEG's dpi, as Python's types."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if not type(value).__module__.startswith("PIL."):
        return value
    if isinstance(value, Rational):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value) if isinstance(value, str) else value
