"""The pictures, texts and histograms of the page, chosen and shrunk so that it stays small."""

from __future__ import annotations

import base64
import io
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..masking import masked_text
from ..problems import require
from ..runs.curves import Array
from ..runs.finding import listing
from ..runs.formatting import format_value, printable_line
from ..runs.media import media_file, media_in
from ..runs.run import Run
from .drawing import data_address, histogram_figure, svg_address
from .hardest import Hardest, ShownSample, hardest_in


class _Limits(NamedTuple):
    section: str
    galleries: int
    in_a_gallery: int
    in_all: int


_LIMITS = {
    "image": _Limits("Pictures", galleries=200, in_a_gallery=48, in_all=400),
    "text": _Limits("Texts", galleries=100, in_a_gallery=24, in_all=100),
    "histogram": _Limits("Histograms", galleries=24, in_a_gallery=20, in_all=480),
}
# Base64 adds a third, and the curves and tables need room too.
_PICTURE_BYTES = 9_000_000
_LONGEST_TEXT = 4000
_NARROWEST_PICTURE = 128
_MOST_HARDEST = 400
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError)


class _Entry(NamedTuple):
    global_step: int
    epoch: int
    folder: Path
    path: str

    @property
    def caption(self) -> str:
        return f"step {self.global_step:,}" + f", epoch {self.epoch:,}" * bool(self.epoch)

    def file(self) -> Path:
        """A page gets shared, so a link must not draw a file from elsewhere into it."""
        path = self.folder / self.path
        if path.is_symlink():
            raise ValueError("it is a link")
        return path


class Item(NamedTuple):
    """A picture at an `address`, a `text`, or the `problem` that stands in their place."""

    caption: str
    address: str = ""
    width: int = 0
    text: str = ""
    problem: str = ""


class Gallery(NamedTuple):
    """One value of one run, by step. `note` says how its items were chosen."""

    title: str
    items: list[Item]
    note: str


class Media(NamedTuple):
    sections: dict[str, list[Gallery]]
    left_out: str
    problems: list[str]


def media_keys(runs: Sequence[Run]) -> list[str]:
    found = (
        key for run in runs for key, last in run.history.last.items() if media_file(last.value)
    )
    return list(dict.fromkeys(found))


def galleries(runs: Sequence[Run], keys: Sequence[str] | None) -> Media:
    sections, left_out, problems = {}, [], []
    entries = _entries(runs, keys)
    for kind, limits in _LIMITS.items():
        titled = entries[kind]
        left_out += [title for title, _ in titled[limits.galleries :]]
        if not (titled := titled[: limits.galleries]):
            continue
        most = min(limits.in_a_gallery, limits.in_all // len(titled))
        budget = _PICTURE_BYTES // sum(min(len(each), most) for _, each in titled)
        section = [_gallery(kind, title, each, most, budget) for title, each in titled]
        problems += [item.problem for gallery in section for item in gallery.items if item.problem]
        sections[limits.section] = section
    if hardest := _hardest_galleries(runs):
        sections = {"Hardest samples": hardest, **sections}
    more = f" So are {len(problems) - 1:,} more files." * (len(problems) > 1)
    return Media(
        sections,
        f"Not shown: {listing(left_out)}. Choose with --keys." if left_out else "",
        [f"{problem} It is left out.{more}" for problem in problems[:1]],
    )


def _hardest_galleries(runs: Sequence[Run]) -> list[Gallery]:
    """Those of the first runs, as far as there is room."""
    found = [(run, hardest) for run in runs for hardest in hardest_in(run) if hardest.samples]
    most = max(_MOST_HARDEST // max(len(found), 1), 10)
    return [
        _hardest_gallery(hardest, most, f", of {run.label}" * (len(runs) > 1))
        for run, hardest in found[: _MOST_HARDEST // most]
    ]


def _hardest_gallery(hardest: Hardest, most: int, of_run: str) -> Gallery:
    shown = hardest.samples[:most]
    note = (
        f"The {len(shown):,} samples with the highest loss at step {hardest.global_step:,}, "
        "worst first. A wrong label often ends up here."
    )
    return Gallery(hardest.name + of_run, list(map(_sample_item, shown)), note)


def _sample_item(sample: ShownSample) -> Item:
    lines = [
        f"#{sample.position}, " * (sample.position is not None)
        + f"loss {format_value('', sample.loss)}",
        *[f"target: {sample.target}"] * bool(sample.target),
        *[f"predicted: {sample.prediction}"] * bool(sample.prediction),
    ]
    caption = "\n".join(lines)
    if sample.picture is None:
        return Item(caption)
    try:
        pixels = np.frombuffer(base64.b64decode(sample.picture["pixels"]), np.uint8)
        pixels = pixels.reshape(sample.picture["shape"])
        grid = pixels[..., 0] if pixels.shape[2] == 1 else pixels
        require("PIL.Image", "plot").fromarray(grid).save(buffer := io.BytesIO(), "PNG")
    except (*_UNREADABLE, IndexError):
        return Item(caption, problem="Its picture is damaged.")
    width = pixels.shape[1] * math.ceil(_NARROWEST_PICTURE / 1.5 / max(pixels.shape[:2]))
    return Item(caption, data_address(buffer.getvalue(), "png"), width)


def _entries(
    runs: Sequence[Run], keys: Sequence[str] | None
) -> dict[str, list[tuple[str, list[_Entry]]]]:
    """By kind, the title and the files of each gallery. A value's runs stand together."""
    found: dict[tuple[str, str], dict[str, list[_Entry]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for row in run.rows() if media_keys([run]) else ():
            for key, file in media_in(row).items() if row["kind"] != "step" else ():
                if not keys or key in keys:
                    entry = _Entry(row["global_step"], row["epoch"], run.directory, file.path)
                    found[file.kind, key][run.label].append(entry)
    titled = defaultdict(list)
    for (kind, key), by_run in found.items():
        for label, entries in by_run.items():
            titled[kind].append((f"{key}, of {label}" if len(runs) > 1 else key, entries))
    return titled


def _gallery(kind: str, title: str, entries: list[_Entry], most: int, budget: int) -> Gallery:
    # Counting back from the end keeps the last one even where there is room for only one.
    places = np.linspace(len(entries) - 1, 0, min(most, len(entries))).round().astype(int)
    items, notes, ridges = [], [], []
    if len(entries) > most:
        how = "evenly spaced from the first to the last" if most > 1 else "the last"
        notes.append(f"{most} of {len(entries):,}, {how}. All are in the run's folder media.")
    for entry in (entries[place] for place in reversed(places)):
        try:
            if kind == "image":
                item, shrunk = _picture(entry, budget)
                items.append(item)
                notes += ["Compressed to keep the page small."] * shrunk
            elif kind == "text":
                items.append(_text(entry))
            else:
                ridges.append(_ridge(entry))
        except FileNotFoundError:
            items.append(Item(entry.caption, problem=f"{entry.folder / entry.path} is missing."))
        except _UNREADABLE as error:
            problem = f"{entry.folder / entry.path} cannot be read: {error}."
            items.append(Item(entry.caption, problem=problem))
    if ridges:
        items.insert(0, Item("", svg_address(histogram_figure(ridges))))
    return Gallery(title, items, " ".join(dict.fromkeys(notes)))


def _picture(entry: _Entry, budget: int) -> tuple[Item, bool]:
    """The file as it is, or if that is over `budget` bytes, as a JPEG that is not."""
    pillow = require("PIL.Image", "plot")  # It comes with matplotlib.
    content, form = entry.file().read_bytes(), "png"
    try:
        picture = pillow.open(io.BytesIO(content), formats=["PNG"]).convert("RGBA")
    except (OSError, SyntaxError, pillow.DecompressionBombError):
        raise ValueError("it is damaged, or no PNG file") from None
    # Small pictures grow by a whole factor, so that their pixels stay sharp.
    width = picture.width * math.ceil(_NARROWEST_PICTURE / max(picture.size))
    if shrunk := len(content) > budget:
        white = pillow.new("RGBA", picture.size, "white")
        picture, form = pillow.alpha_composite(white, picture).convert("RGB"), "jpeg"
        side = min(max(picture.size), 2048)
        while len(content) > budget:
            picture.thumbnail((side, side))
            picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
            content, side = buffer.getvalue(), side * 3 // 4
        width = min(width, max(picture.width, _NARROWEST_PICTURE))
    return Item(entry.caption, data_address(content, form), width), shrunk


def _text(entry: _Entry) -> Item:
    with entry.file().open(encoding="utf-8-sig", errors="replace") as file:
        start = masked_text(file.read(2 * _LONGEST_TEXT))  # A cut secret would be missed.
    text = "\n".join(map(printable_line, start.split("\n")))
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]} ... (the rest is in {entry.path})"
    return Item(entry.caption, text=text)


def _ridge(entry: _Entry) -> tuple[str, Array, Array]:
    stored = json.loads(entry.file().read_bytes())
    edges, counts = (np.array(stored[name], np.float64) for name in ("edges", "counts"))
    if counts.ndim != 1 or not len(counts) or edges.shape != (len(counts) + 1,):
        raise ValueError("its edges and counts do not fit each other")
    if not (np.isfinite(counts).all() and (np.abs(edges) < 1e300).all()):
        raise ValueError("its numbers are too large to draw")
    apart = int(stored["not_finite"])
    return f"{entry.global_step:,}" + f" ({apart:,} not finite)" * bool(apart), edges, counts
