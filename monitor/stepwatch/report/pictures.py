"""Images, masks and drawings as data URIs. Bad pixels are striped."""

from __future__ import annotations

import base64
import colorsys
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from stepwatch.report.tensors import Array, Flags

# No red: that is kept for what is wrong.
PALETTE = (
    *("#4477aa", "#66ccee", "#228833", "#ccbb44", "#8866cc", "#bbbbbb", "#114455", "#99dd99"),
    *("#997744", "#44aa99", "#332288", "#eeddaa", "#556622", "#bbaaee", "#555555", "#2299ff"),
)
_RED, _WHITE, _BLACK, _BOX = (230, 30, 50), (255, 255, 255), (0, 0, 0), (70, 230, 255)
# An image cannot inherit the page's colours, so these read on both light and dark.
_LINES = ("#3b82f6", "#e8890c", "#10a37f", "#a66bf0", "#22b8cf", "#a3a021")
BAD, GREY = "#ef4444", "#808895"
STROKE = 'fill="none" stroke-linecap="round" stroke-linejoin="round" vector-effect="non-scaling-stroke"'
_GOLDEN_SHARE = 0.618034
MOST_BANDS, MOST_NUMBERED_BOXES = 15, 12
SMALL_SHARE = 0.01
"""Bad pixels that cover less of a picture than this also get a ring."""


class Box(NamedTuple):
    label: str
    corners: list[float]
    """In shares of the picture's width and height."""
    bad: bool


def channels_last(values: Array) -> Array | None:
    """One sample as height x width x channels, if its shape is that of a picture."""
    has_bands = values.ndim == 3 and len(values) <= MOST_BANDS < min(values.shape[1:])
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and (has_bands or values.shape[0] in (1, 3, 4)):
        values = np.moveaxis(values, 0, -1)
    is_picture = values.ndim == 3 and (has_bands or values.shape[2] in (1, 3, 4)) and min(values.shape[:2]) > 4
    return values if is_picture and values.size else None


def lost_channels(bad: Flags) -> list[int]:
    """Those that are mostly bad, while another is not. Striping them would hide the picture."""
    is_lost = bad.mean((0, 1)) > 0.5
    return [] if is_lost.all() else np.flatnonzero(is_lost).tolist()


def image(values: Array, bad: Flags, side: int, boxes: Sequence[Box] = ()) -> str:
    """Stretched to its own range, which undoes whatever normalisation it went through."""
    lost = lost_channels(bad)
    kept = [channel for channel in range(values.shape[2]) if channel not in lost]
    # With one of three colours missing, grey is truer than any tint.
    drawn = kept[:3] if len(kept) >= 3 and kept[:3] == [0, 1, 2] else kept[:1]
    levels, good = values[..., drawn].astype(np.float64) / 2, ~bad[..., drawn]
    low, high = (levels[good].min(), levels[good].max()) if good.any() else (0, 1)
    scaled = (np.where(good, levels, low) - low) / ((high - low) or 1)
    pixels = np.broadcast_to((scaled * 255).round().astype(np.uint8), (*values.shape[:2], 3))
    picture = _picture(pixels, np.asarray(bad[..., kept].any(-1)), side)
    if lost:
        ImageDraw.Draw(picture).rectangle([0, 0, picture.width - 1, picture.height - 1], outline=_RED, width=side // 48)
    for box in boxes:
        _draw_box(picture, box, is_numbered=side > 200 and (box.bad or len(boxes) <= MOST_NUMBERED_BOXES))
    return _png(picture)


def mask(classes: Array, bad: Flags, side: int) -> str:
    found, positions = np.unique(np.where(bad, 0, classes), return_inverse=True)
    colours = np.array([ImageColor.getrgb(colour_of(value)) for value in found], np.uint8)
    return _png(_picture(colours[positions.reshape(classes.shape)], bad, side))


def colour_of(value: float) -> str:
    """A class has the same colour in every mask. Past the palette, hues lie far apart for classes that are near."""
    if 0 <= (whole := int(value)) < len(PALETTE):
        return PALETTE[whole]
    whole %= 2**16
    hue, lightness = 0.08 + 0.75 * (whole * _GOLDEN_SHARE % 1), (0.3, 0.5, 0.72)[whole % 3]
    return "#" + bytes(round(255 * part) for part in colorsys.hls_to_rgb(hue, lightness, 0.45 + whole % 2 * 0.4)).hex()


def line_colour(number: int) -> str:
    return _LINES[number % len(_LINES)]


def svg(attributes: str, shapes: Sequence[str]) -> str:
    text = f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>{"".join(shapes)}</svg>'
    return data_uri("image/svg+xml", text.encode())


def data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _picture(pixels: Array, bad: Flags, side: int) -> Image.Image:
    height, width = bad.shape
    scale = side / max(height, width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    picture = Image.fromarray(np.ascontiguousarray(pixels))
    picture = picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
    return _marked(picture, bad) if bad.any() else picture


def _draw_box(picture: Image.Image, box: Box, is_numbered: bool) -> None:
    """One that is inside out, has no width or lies outside can still be seen."""
    draw, thickness = ImageDraw.Draw(picture), max(1, max(picture.size) // (64 if box.bad else 96))
    across, down = (np.sort(np.clip(box.corners[axis::2], 0, 1)) * (picture.size[axis] - 1) for axis in (0, 1))
    (left, right), (top, bottom) = across.tolist(), down.tolist()
    for colour, grown in ((_WHITE if box.bad else _BLACK, 1), (_RED if box.bad else _BOX, 0)):
        reach = thickness / 2 + grown
        edges = [left - reach, top - reach, right + reach, bottom + reach]
        draw.rectangle(edges, outline=colour, width=thickness + 2 * grown)
    if is_numbered:
        font, corner = ImageFont.load_default(20), (min(left, picture.width - 30) + 2, max(top - 24, 0))
        x1, y1, x2, y2 = draw.textbbox(corner, box.label, font)
        draw.rectangle([x1 - 4, y1 - 3, x2 + 4, y2 + 3], fill=_RED if box.bad else _BOX)
        draw.text(corner, box.label, _WHITE if box.bad else _BLACK, font)


def _png(picture: Image.Image) -> str:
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
