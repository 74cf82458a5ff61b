"""Whether lower or higher is better for a number of the script's own, told by its name."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

SCRIPT_PREFIX = "script_"

_LOWEST = re.compile(
    r"\w*loss(es)?[dg]?|err(ors?)?[dg]?|cost|ppl|perplexity|nll|bpc|bpb|bpd"
    r"|r?mse|mae|mape|bce|xent|wer|cer|eer|fid|lpips|regret"
)
_HIGHEST = re.compile(
    r"(val|test|train|[bm])?acc|accurac(y|ies)|correct|f1|(roc|pr)?auc|auc?roc|auprc?|precision"
    r"|prec|recall|m?ap|m?iou|dice|r2|mcc|bleu|rougel?|psnr|ssim|ndcg|mrr|rewards?|returns?|top[15]"
)
#: With one of these the number only describes a metric, as `loss_scale` and `reward_std` do.
_NEITHER = re.compile(r"std|stddev|var|variance|scale|weight|coef|coeff|steps|time|count")


def mode_by_name(name: str) -> Literal["min", "max"] | None:
    """Gives "min" for `script_val_loss`, "max" for `script_acc1`, and None if no word says.

    A word for a loss wins, as in `top1_error` and `reward_loss`.
    """
    words = re.findall(r"[a-z]+\d*", name.lower())
    words += [word.rstrip("0123456789") for word in words]
    if any(map(_NEITHER.fullmatch, words)):
        return None
    if any(map(_LOWEST.fullmatch, words)):
        return "min"
    return "max" if any(map(_HIGHEST.fullmatch, words)) else None


def script_modes(keys: Iterable[str]) -> dict[str, str]:
    """The mode of each of the script's own numbers among `keys` that has one."""
    own = (key for key in keys if key.startswith(SCRIPT_PREFIX))
    return {key: mode for key in own if (mode := mode_by_name(key))}
