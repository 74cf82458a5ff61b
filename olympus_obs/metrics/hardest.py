"""The samples that a model gets most wrong."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..accumulators.accumulator import Accumulator
from ..observers.batch import BadBatch, Batch, arrays_in
from ..observers.schedule import checked_count
from .labels import argmax
from .mergeable import IDENTITY, MergeableMetric, series_of
from .next_token import IGNORED
from .options import KEYS
from .shapes import Pairing, as_tensor, by_piece, numbers, pair_of

_PAIRING = Pairing(KEYS, None, IGNORED)
_CHANNELS = (1, 3, 4)
_SIDES = range(8, 65)  # Pixels. What is smaller is no picture, and what is larger is shrunk.
_LONGEST_LIST = 64


def _badness(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss


class Worst(Accumulator):
    """At most `k` samples, the highest loss first. A tie goes to the lower index."""

    def __init__(self, k: int) -> None:
        self._k = k
        self.samples: list[dict[str, Any]] = []

    def threshold(self) -> float:
        """No sample with a lower loss can get in."""
        return _badness(self.samples[-1]["loss"]) if len(self.samples) >= self._k else -math.inf

    def add(self, samples: list[dict[str, Any]]) -> None:
        ranked = sorted(
            self.samples + samples, key=lambda s: (-_badness(s["loss"]), s["index"] or 0)
        )
        distinct: dict[Any, dict[str, Any]] = {}
        for place, sample in enumerate(ranked):  # A sampler may draw a sample twice.
            distinct.setdefault((place,) if sample["index"] is None else sample["index"], sample)
        self.samples = list(distinct.values())[: self._k]

    def merge(self, other: Self) -> None:
        self.add(other.samples)


class HardestSamples(MergeableMetric[Worst], slow=True, same_on_ranks=(IDENTITY, "k")):
    """In a `Validation`, keeps the samples with the highest loss, for `samples` and the report.

    A sample's loss is the validation's own, taken of that sample alone. Where that cannot be had,
    it is the cross-entropy of class scores, or else the mean squared error. A `step` may return
    them as `sample_losses`. Inputs that are pictures are kept too, at up to 64 pixels a side.
    It waits for the device once a batch.

    Args:
        k: How many samples to keep.

    Example:
        hardest = oo.HardestSamples(10)
        obs = oo.ObserverList(oo.Validation(loader, hardest, loss_fn=F.cross_entropy), task=model)
    """

    def __init__(self, k: int = 20) -> None:
        self.k = checked_count("HardestSamples", "k", k)
        super().__init__("hardest_samples")

    @property
    def samples(self) -> list[dict[str, Any]]:
        """Dicts of `index`, `loss`, `target` and `prediction`, the worst first.

        `loader.dataset[index]` is the sample. With a loader that has no sampler, `index` counts
        the samples in their order; on several ranks it is then None. A target or a prediction of
        more than 64 numbers is None.
        """
        return [{k: v for k, v in s.items() if k != "picture"} for s in self.with_pictures()]

    def with_pictures(self) -> list[dict[str, Any]]:
        """`samples`, each with its `picture` if it has one, as `run.json` stores them."""
        return list(series_of(self).current().samples)

    def set_samples(self, samples: list[dict[str, Any]]) -> None:
        """Takes `samples` as `with_pictures` gave them, after a resume."""
        series_of(self).clear()
        series_of(self).next(self.observers.clock).add(samples)

    def empty(self) -> Worst:
        return Worst(self.k)

    def update(self, summary: Worst, batch: Batch) -> None:
        losses, targets, predicted = _judged(batch)
        indices = batch.get("indices")
        if indices is None or len(indices) != len(losses):
            indices = [None] * len(losses)
        indices = indices.tolist() if hasattr(indices, "tolist") else indices
        least, pictures = summary.threshold(), _pictures_in(batch.input, len(losses))
        rows = [
            row for row, loss in enumerate(losses) if loss is not None and _badness(loss) >= least
        ]
        rows.sort(key=lambda row: (-_badness(losses[row]), indices[row] or 0))
        summary.add(
            [
                {"index": indices[row], "loss": losses[row]}
                | {"target": _plain(targets, row), "prediction": _plain(predicted, row)}
                | ({} if pictures is None else {"picture": _picture(pictures[row])})
                for row in rows[: self.k]
            ]
        )

    def compute(self, summary: Worst) -> None:
        return None


def _judged(batch: Batch) -> tuple[list[Any], Tensor | None, Tensor | None]:
    """Each sample's loss, which is None if it has no target; its target; and its prediction."""
    losses = batch.get("sample_losses")
    if losses is not None:
        losses = as_tensor(numbers(losses, "'sample_losses'"))
        if losses.ndim != 1:
            raise BadBatch(f"needs one of 'sample_losses' a sample, not {tuple(losses.shape)}.")
        if not (hasattr(batch.get("predictions"), "shape") and hasattr(batch.targets, "shape")):
            return losses.tolist(), None, None
    pair, size = pair_of(batch, _PAIRING), batch.size if losses is None else len(losses)
    targets, predicted = as_tensor(pair.targets), as_tensor(pair.predictions)
    if not size or targets.numel() % size:
        raise BadBatch(f"cannot divide {pair.shapes()} among {size} samples.")
    counted = torch.ones_like(targets, dtype=torch.bool)
    if not pair.is_elementwise() and (losses is None or pair.has_classes(pair.class_dim)):
        scores, targets = as_tensor(pair.class_scores()), targets.long()
        predicted, counted = as_tensor(argmax(scores)), targets != IGNORED
        if losses is None:
            flat = targets.reshape(-1)
            each = by_piece(
                lambda piece, rows: F.cross_entropy(piece.float(), flat[rows], reduction="none"),
                scores,
            )
            losses = each.reshape(size, -1).sum(1) / counted.reshape(size, -1).sum(1)
    elif losses is None:
        errors = predicted.reshape(size, -1).float() - targets.reshape(size, -1).float()
        losses = errors.square().mean(1)
    has_targets = counted.reshape(size, -1).any(1).tolist()
    listed = [loss if has else None for loss, has in zip(losses.tolist(), has_targets, strict=True)]
    return listed, targets.reshape(size, -1), predicted.reshape(size, -1)


def _plain(rows: Tensor | None, row: int) -> Any:
    if rows is None or rows.shape[1] > _LONGEST_LIST:
        return None
    return (rows.long() if rows.dtype is torch.bool else rows)[row].squeeze(0).tolist()


def _pictures_in(input: Any, size: int) -> Tensor | None:
    """The first tensor of the input that is a batch of pictures, as `(N, C, H, W)`."""
    inputs = input[0] if isinstance(input, tuple | list) and input else input
    for array in arrays_in(inputs if isinstance(inputs, Mapping) else [inputs]):
        pixels = torch.as_tensor(array)
        if pixels.ndim == 3 and pixels.shape[1] == pixels.shape[2]:
            pixels = pixels[:, None]
        elif pixels.ndim == 4 and pixels.shape[1] not in _CHANNELS:
            pixels = pixels.movedim(3, 1)
        has_pixels = pixels.is_floating_point() or pixels.dtype is torch.uint8
        fits = pixels.ndim == 4 and len(pixels) == size and pixels.shape[1] in _CHANNELS
        if has_pixels and fits and min(pixels.shape[2:]) >= _SIDES[0]:
            return pixels
    return None


def _picture(pixels: Tensor) -> dict[str, Any]:
    """Floats outside 0 to 1 were normalized, and are stretched from black to white."""
    levels = pixels.detach().cpu().float().nan_to_num(0, 0, 0)
    if pixels.is_floating_point():
        low, high = levels.aminmax()
        levels = 255 * (levels if low >= 0 and high <= 1 else (levels - low) / (high - low))
    if (scale := _SIDES[-1] / max(levels.shape[1:])) < 1:
        height, width = (max(1, round(side * scale)) for side in levels.shape[1:])
        levels = F.adaptive_avg_pool2d(levels, (height, width))
    array = levels.nan_to_num().round().byte().movedim(0, 2).numpy()
    return {"shape": list(array.shape), "pixels": base64.b64encode(array.tobytes()).decode()}
