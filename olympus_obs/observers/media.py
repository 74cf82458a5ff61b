"""Pictures, texts and histograms: values to publish that a `Logger` stores as files.

Each takes a copy on the host when it is made, so it can be sent between ranks, and later changes
to its source do not reach it.
"""

from __future__ import annotations

import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..masking import masked_text
from ..problems import require
from .schedule import checked_count

_CHANNELS = (1, 3, 4)
_GAP = 2  # Pixels between the pictures of a grid.


class Image:
    """A picture, or a batch of them as one grid. A `Logger` stores it as a PNG file.

    `uint8` pixels are taken as they are. Any others run from black at 0 to white at 1. If some
    lie outside that by over 1% of the largest, the lowest of the whole batch becomes black and
    the highest white.

    Args:
        x: A tensor or array of shape (H, W), (C, H, W) or (H, W, C), where C is 1, 3 or 4; a
            batch (N, C, H, W) or (N, H, W, C), or a list of pictures of one shape; a matplotlib
            figure; or a Pillow image. Where both ends could be the channels, a tensor has them
            first and an array last.
        value_range: The values of black and white, such as (-1, 1), in place of the rule above.

    Example:
        obs.publish(samples=oo.Image(generator(noise)))
    """

    def __init__(self, x: Any, *, value_range: tuple[float, float] | None = None) -> None:
        pillow = require("PIL.Image", "media")
        file = io.BytesIO()
        if hasattr(x, "savefig"):
            x.savefig(file, format="png")
        else:
            x = [_unwrapped(each) for each in x] if isinstance(x, list | tuple) else _unwrapped(x)
            grid = _grid(_as_bytes(_as_batch(x), value_range))
            pillow.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid).save(file, "PNG")
        self._png = file.getvalue()

    def to_file(self, stem: Path) -> Path:
        """Writes the file, and gives its path.

        Args:
            stem: The path without its suffix.
        """
        return _written(stem, ".png", self._png)

    def __str__(self) -> str:
        width, height = (int.from_bytes(self._png[at : at + 4]) for at in (16, 20))  # PNG's header.
        return f"<image {width}x{height}>"

    def _repr_png_(self) -> bytes:
        return self._png


class Text:
    """A text of any length, such as a generated sample. A `Logger` stores it as a UTF-8 file.

    Args:
        s: The text. Reports show it as it is, and never as markup.

    Example:
        obs.publish(sample=oo.Text(tokenizer.decode(tokens)))
    """

    def __init__(self, s: str) -> None:
        if not isinstance(s, str):
            raise TypeError(
                f"Text takes a str, not a {type(s).__name__}. Decode tokens, or join a list, first."
            )
        self._text = str(s)

    def to_file(self, stem: Path) -> Path:
        """Writes the file, and gives its path.

        Args:
            stem: The path without its suffix.
        """
        return _written(stem, ".txt", masked_text(self._text).encode(errors="backslashreplace"))

    def __str__(self) -> str:
        return self._text


class Histogram:
    """How some numbers are spread. A `Logger` stores it as a JSON file.

    The file has the `edges` of the bins, their `counts`, and `not_finite`, which counts NaN and
    the infinities apart.

    Args:
        x: A tensor, array or list of numbers, of any shape.
        bins: How many bins of equal width lie between the lowest number and the highest.

    Example:
        obs.publish(weights=oo.Histogram(model.head.weight))
    """

    def __init__(self, x: Any, *, bins: int = 64) -> None:
        bins = checked_count("Histogram", "bins", bins)
        numbers = _on_host(x, "Histogram", "a tensor, an array or a list of numbers").ravel()
        finite = numbers[np.isfinite(numbers)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        if low == high:
            margin = max(0.5, math.ulp(low))
            low, high = low - margin, high + margin
        # Unlike NumPy's own, these edges neither overflow nor repeat for an extreme range.
        share = np.linspace(0, 1, bins + 1)
        edges = np.unique((low * (1 - share) + high * share).clip(low, high))
        self._size = numbers.size
        self._contents = {
            "edges": edges.tolist(),
            "counts": np.histogram(finite, edges)[0].tolist(),
            "not_finite": numbers.size - finite.size,
        }

    def to_file(self, stem: Path) -> Path:
        """Writes the file, and gives its path.

        Args:
            stem: The path without its suffix.
        """
        return _written(stem, ".json", json.dumps(self._contents).encode())

    def __str__(self) -> str:
        return f"<histogram of {self._size:,}>"


def is_picture(x: Any) -> bool:
    """Whether it is a matplotlib figure or a Pillow image, which is logged as an `Image`."""
    return hasattr(x, "savefig") or hasattr(x, "getpixel")


def _written(stem: Path, suffix: str, data: bytes) -> Path:
    path = stem.with_name(stem.name + suffix)
    path.write_bytes(data)
    return path


def _on_host(x: Any, owner: str, wanted: str) -> NDArray[Any]:
    def convert(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [convert(each) for each in item]
        if not isinstance(item, torch.Tensor):
            return item
        item = item.detach().cpu().to_dense()
        # NumPy has no bfloat16.
        return (item.float() if item.is_floating_point() and item.itemsize < 4 else item).numpy()

    try:
        array = np.asarray(convert(x))
    except ValueError:
        raise ValueError(f"{owner} got a list whose items differ in shape.") from None
    if array.dtype.kind not in "buif":
        found = f"{type(x).__name__} of {x.dtype}" if hasattr(x, "dtype") else f"{x!r:.60}"
        raise TypeError(f"{owner} takes {wanted}, not {found}.")
    return array.astype(np.float32) if array.dtype == bool else array


def _unwrapped(x: Any) -> Any:
    """A Pillow image as an array of its greys or colours, and anything else as it is."""
    if not isinstance(x, require("PIL.Image", "media").Image):
        return x
    plain = x.mode in ("L", "RGB", "F") or x.mode.startswith("I")
    return np.asarray(x if plain else x.convert("RGBA"))


def _as_batch(x: Any) -> NDArray[Any]:
    """The pixels as (N, H, W, C)."""
    pixels = _on_host(x, "Image", "a tensor, an array, a matplotlib figure or a Pillow image")
    shape, first = pixels.shape, x
    if isinstance(x, list | tuple) and x and hasattr(first := x[0], "shape") and len(shape) == 3:
        return pixels[..., None]  # A list of grey pictures, whatever their number.
    if pixels.size and len(shape) == 2:
        return pixels[None, :, :, None]
    if pixels.size and len(shape) in (3, 4):
        batch = pixels.reshape(-1, *shape[-3:])
        may_be_last = shape[-1] in _CHANNELS
        if shape[-3] in _CHANNELS and (isinstance(first, torch.Tensor) or not may_be_last):
            return batch.transpose(0, 2, 3, 1)
        if may_be_last:
            return batch
    raise ValueError(
        f"Image got the shape {shape}, which is no picture. It takes (H, W), (C, H, W), (H, W, C), "
        "(N, C, H, W) or (N, H, W, C), with 1, 3 or 4 channels C and no size of 0. "
        "For a batch (N, H, W) of grey pictures, pass x[:, None]."
    )


def _as_bytes(pixels: NDArray[Any], value_range: tuple[float, float] | None) -> NDArray[np.uint8]:
    if value_range is None and pixels.dtype == np.uint8:
        return pixels
    pixels = pixels.astype(np.float64)
    low, high = _range_of(pixels) if value_range is None else _checked_range(value_range)
    shares = (pixels.clip(low, high) / 2 - low / 2) / (high / 2 - low / 2)  # Halves never overflow.
    levels: NDArray[np.uint8] = np.rint(np.nan_to_num(shares) * 255).astype(np.uint8)
    return levels


def _range_of(pixels: NDArray[Any]) -> tuple[float, float]:
    finite = pixels[np.isfinite(pixels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    # Undoing a normalization leaves a pixel at -1e-7, which must not brighten a dark picture.
    slack = 0.01 * max(abs(low), abs(high))
    if low >= -slack and high <= 1 + slack:
        return 0, 1
    return (low, high) if low < high else (0, 255)  # A single value cannot be stretched.


def _checked_range(given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"Image: value_range is (black, white), such as (-1, 1), not {given!r}.")
    return low, high


def _grid(batch: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """As near to a square as it can be, row by row."""
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    tiles = np.pad(batch, ((0, rows * columns - count), (0, _GAP), (0, _GAP), (0, 0)))
    tiles = tiles.reshape(rows, columns, height + _GAP, width + _GAP, channels).swapaxes(1, 2)
    return tiles.reshape(rows * (height + _GAP), -1, channels)[:-_GAP, :-_GAP]
