"""Images and masks as PNG data URIs, with their bad pixels striped."""

from __future__ import annotations

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from stepwatch.report.tensors import Array, Flags

# No red: that is kept for what is wrong.
PALETTE = (
    *("#4477aa", "#66ccee", "#228833", "#ccbb44", "#8866cc", "#bbbbbb", "#114455", "#99dd99"),
    *("#997744", "#44aa99", "#332288", "#eeddaa", "#556622", "#bbaaee", "#555555", "#2299ff"),
)
_COLOURS = np.array([list(bytes.fromhex(colour[1:])) for colour in PALETTE], np.uint8)
_RED, _WHITE = (230, 30, 50), (255, 255, 255)
SMALL_SHARE = 0.01
"""Bad pixels that cover less of a picture than this also get a ring."""


def channels_last(values: Array) -> Array | None:
    """One sample as height x width x channels, if its shape is that of a picture."""
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and values.shape[0] in (1, 3, 4):
        values = np.moveaxis(values, 0, -1)
    is_picture = values.ndim == 3 and values.shape[2] in (1, 3, 4) and min(values.shape[:2]) > 4
    return values if is_picture else None


def image(values: Array, bad: Flags, side: int) -> str:
    """Stretched to its own range, which undoes whatever normalisation it went through."""
    levels, good = values[..., :3].astype(np.float64) / 2, ~bad[..., :3]
    low, high = (levels[good].min(), levels[good].max()) if good.any() else (0, 1)
    scaled = (np.where(good, levels, low) - low) / ((high - low) or 1)
    pixels = np.broadcast_to((scaled * 255).round().astype(np.uint8), (*values.shape[:2], 3))
    return _png(pixels, np.asarray(bad.any(-1)), side)


def mask(classes: Array, bad: Flags, side: int) -> str:
    return _png(_COLOURS[_positions(np.where(bad, 0, classes))], bad, side)


def colour_of(value: float) -> str:
    return PALETTE[int(_positions(np.array(value)))]


def data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _positions(classes: Array) -> Array:
    return np.asarray(np.trunc(classes.astype(np.float64)) % len(PALETTE)).astype(np.intp)


def _png(pixels: Array, bad: Flags, side: int) -> str:
    height, width = bad.shape
    scale = side / max(height, width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    picture = Image.fromarray(np.ascontiguousarray(pixels))
    picture = picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
    if bad.any():
        picture = _marked(picture, bad)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return data_uri("image/png", file.getvalue())


def _marked(picture: Image.Image, bad: Flags) -> Image.Image:
    # Averaged in floating point, so that one bad pixel in a million survives the shrinking.
    shares = Image.fromarray(bad.astype(np.float32)).resize(picture.size, Image.Resampling.BOX)
    rows, columns = np.nonzero(np.asarray(shares) > 0)
    pixels = np.array(picture)
    pixels[rows, columns] = np.where(((rows + columns) % 12 < 8)[:, None], _RED, _WHITE)
    marked = Image.fromarray(pixels)
    if 0 < len(rows) < SMALL_SHARE * picture.width * picture.height:
        margin = max(picture.size) // 14
        box = [
            int(columns.min()) - margin,
            int(rows.min()) - margin,
            int(columns.max()) + margin,
            int(rows.max()) + margin,
        ]
        for colour, thickness in ((_WHITE, 8), (_RED, 5)):
            ImageDraw.Draw(marked).rounded_rectangle(box, margin, outline=colour, width=thickness)
    return marked
