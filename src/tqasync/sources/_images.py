"""Decodes the images in the Arrow files of a Hugging Face dataset, without that library.

Arrow holds an image as a struct of `bytes` and `path`. Only the dataset's features, which are JSON
in the schema's metadata, say that it is one.
"""

import json
from collections.abc import Mapping
from io import BytesIO
from typing import Any

from tqasync.errors import ConfigError, SchemaError


def image_features(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    """The feature of each column that has images, at any depth, from a schema's metadata."""
    info = json.loads((metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return {name: one for name, one in (info.get("features") or {}).items() if _has_images(one)}


def decode_images(rows: list[Any], feature: Any, what: str) -> list[Any]:
    """The rows of the column `what`, with PIL images as `datasets` would give them."""
    try:
        return [_decode(row, feature) for row in rows]
    except ImportError:
        raise ConfigError(f"{what} holds images, which need Pillow: pip install pillow") from None
    except OSError as error:
        raise SchemaError(f"{what} has an image that cannot be read: {error}") from None


def _has_images(feature: Any) -> bool:
    if isinstance(feature, list):
        return _has_images(feature[0])
    if not isinstance(feature.get("_type"), str):
        return any(map(_has_images, feature.values()))
    if "feature" in feature:
        return _has_images(feature["feature"])
    return bool(feature["_type"] == "Image" and feature.get("decode", True))


def _decode(value: Any, feature: Any) -> Any:
    if value is None or not _has_images(feature):
        return value
    if isinstance(feature, list):
        return [_decode(item, feature[0]) for item in value]
    if not isinstance(feature.get("_type"), str):
        return {key: _decode(item, feature[key]) for key, item in value.items()}
    if "feature" not in feature:
        return _open(value, feature.get("mode"))
    if isinstance(value, dict):  # a `Sequence` of dicts is stored as a dict of lists
        return {key: _decode(items, [feature["feature"][key]]) for key, items in value.items()}
    return _decode(value, [feature["feature"]])


def _open(stored: dict[str, Any], mode: str | None) -> Any:
    from PIL import Image, ImageOps

    image = Image.open(stored["path"] if stored["bytes"] is None else BytesIO(stored["bytes"]))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image.convert(mode) if mode and mode != image.mode else image
