"""Positions and values as text, the same on the bar and in `train.log`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..problems import say
from ..runs.formatting import format_number, format_value, formatter_of, printable

if TYPE_CHECKING:  # A script that has no torch is logged too.
    from ..observers.view import Clock


def is_timing(name: str) -> bool:
    return name in ("time", "eta", "mfu") or name.endswith(("_time", "_eta", "_per_second", "_mfu"))


def is_about_the_machine(name: str) -> bool:
    return is_timing(name) or name.endswith("_bytes")


def position_of(clock: Clock, epoch: int) -> str:
    """`epoch` is the clock's current one."""
    steps, epochs, length = clock.max_steps, clock.max_epochs, clock.epoch_length
    step = f"step {clock.global_step}/{steps}" if steps else f"step {clock.global_step}"
    if not epoch:
        return step
    batch = (
        "" if not clock.batch else f" [{clock.batch}/{length}]" if length else f" [{clock.batch}]"
    )
    return f"epoch {epoch}/{epochs}{batch}  {step}" if epochs else f"epoch {epoch}{batch}  {step}"


@functools.lru_cache(4096)
def _style_of(name: str) -> tuple[str, Callable[[float], str]]:
    return printable(name), formatter_of(name)


def value_texts(values: Mapping[str, Any]) -> list[str]:
    """Lists, such as a confusion matrix, do not fit a line."""
    texts = []
    for name, value in values.items():
        label, formatter = _style_of(name)
        if type(value) is not float:
            if not isinstance(value, list | dict):
                texts.append(f"{label} {format_value(name, value)}")
        elif formatter is format_number and 0 < value < 999:  # Most values, spared the call.
            texts.append(f"{label} {value:#.4g}")
        else:
            texts.append(f"{label} {formatter(value)}")
    return texts


def print_above_bars(line: str) -> None:
    from tqdm import tqdm

    # Making tqdm's lock would fix the start method of multiprocessing for the whole process.
    with tqdm.external_write_mode(nolock=True):
        say(line, sys.stdout)
