"""Lining a causal language model's logits up with the tokens that they predict."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F

from ..probes.events import IGNORED as IGNORED
from .options import checked_type

#: An attribute of scores whose classes are known to be in dimension 1, whatever `class_dim` says.
CLASSES_FIRST = "olympus_obs_classes_first"
#: For warnings: what a `step` returns for a causal model.
USE_NEXT_TOKEN = "{'loss': out.loss, **oo.next_token(out.logits, labels)}"


def classes_first(logits: torch.Tensor) -> torch.Tensor:
    """A view `(N, V, T)` of logits `(N, T, V)`, which metrics read rightly with any `class_dim`."""
    view = logits.movedim(-1, 1)
    setattr(view, CLASSES_FIRST, True)
    return view


def next_token(
    logits: torch.Tensor, labels: Any, ignore_index: int | None = -100
) -> dict[str, Any]:
    """The context of a causal language model: each position predicts the next label.

    Args:
        logits: The model's output `(N, T, V)`. It is not copied.
        labels: The tokens `(N, T)`, not shifted, as transformers models take them.
        ignore_index: The label of padding, and of other tokens that do not count.

    Returns:
        `predictions`, a view `(N, V, T)` of the logits; `targets` `(N, T)`, with -100 where
        nothing is predicted; and `tokens`, the number of the other targets.

    Example:
        obs.record(loss=output.loss, **next_token(output.logits, labels))
    """
    if not isinstance(logits, torch.Tensor):
        raise TypeError(
            f"next_token needs a tensor of logits, not a {type(logits).__name__}. "
            "For the output of a transformers model, pass output.logits."
        )
    checked_type("next_token", "ignore_index", ignore_index, Integral, optional=True)
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"next_token needs a tensor or an array of labels, not a {type(labels).__name__}."
        ) from None
    if logits.ndim != 3 or logits.shape[:2] != labels.shape or labels.is_floating_point():
        raise ValueError(
            f"next_token got logits of shape {tuple(logits.shape)} and {labels.dtype} labels of "
            f"shape {tuple(labels.shape)}. Give logits (N, T, V) and integer labels (N, T), "
            "neither of them shifted."
        )
    # The labels move and not the logits, since a slice of those could not be flattened in place.
    targets = F.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)
    if ignore_index not in (IGNORED, None):
        targets = targets.masked_fill(targets == ignore_index, IGNORED)
    tokens = (targets != IGNORED).sum()
    return {"predictions": classes_first(logits), "targets": targets, "tokens": tokens}
