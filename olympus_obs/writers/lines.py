"""Positions and values as text, the same on the bar and in `train.log`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

from ..observers.view import Clock
from ..problems import say
from ..runs.formatting import format_value, formatter_of, printable

_label = functools.lru_cache(4096)(printable)  # The same names come in every row.


def is_timing(name: str) -> bool:
    return name in ("time", "eta", "mfu") or name.endswith(("_time", "_eta", "_per_second", "_mfu"))


def is_about_the_machine(name: str) -> bool:
    return is_timing(name) or name.endswith("_bytes")


def _of(count: int, total: int | None) -> str:
    return f"{count}/{total}" if total else str(count)


def position_of(clock: Clock) -> str:
    step = f"step {_of(clock.global_step, clock.max_steps)}"
    if not clock.current_epoch:
        return step
    batch = f" [{_of(clock.batch, clock.epoch_length)}]" if clock.batch else ""
    return f"epoch {_of(clock.current_epoch, clock.max_epochs)}{batch}  {step}"


def value_texts(values: Mapping[str, Any]) -> list[str]:
    """Lists, such as a confusion matrix, do not fit a line."""
    return [
        f"{_label(name)} {formatter_of(name)(v) if type(v) is float else format_value(name, v)}"
        for name, v in values.items()
        if not isinstance(v, (list, dict))
    ]


def print_above_bars(line: str) -> None:
    from tqdm import tqdm

    # Making tqdm's lock would fix the start method of multiprocessing for the whole process.
    with tqdm.external_write_mode(nolock=True):
        say(line, sys.stdout)
