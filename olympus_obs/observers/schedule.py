"""The vocabulary of schedules and priorities, and what is valid in them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

from ..registry import PRIORITIES

T = TypeVar("T")

# Units whose numbers the loop passes, and the attribute that holds each one's frequency.
FREQUENCIES = {unit: f"frequency_new_{unit}" for unit in ("epoch", "batch", "trial")}
UNITS = (*FREQUENCIES, "global_step", "samples", "tokens", "seconds", "budget")
# Each name of a frequency, and its other name.
TWIN_NAMES = {name: f"frequency_{unit}" for unit, name in FREQUENCIES.items()}
TWIN_NAMES |= {alias: name for name, alias in TWIN_NAMES.items()}


class Schedule(NamedTuple):
    """When an observer runs, beside its frequencies."""

    #: Periods on the list's clock, by unit.
    triggers: Mapping[str, float]
    #: Whether the user chose at which batches it runs.
    throttled: bool = False
    #: Whether the triggers are the user's, and no longer the class's.
    chosen: bool = False


def unit_of(event: str) -> str | None:
    """`"batch"` for `"end_batch"`; None for an event that no frequency throttles."""
    phase, _, unit = event.partition("_")
    return unit if phase in ("start", "new", "end") and unit in FREQUENCIES else None


def checked_period(owner: str, unit: str, period: Any) -> Any:
    whole = unit not in ("seconds", "budget")
    if isinstance(period, bool) or not isinstance(period, Real):
        raise TypeError(f"{owner}: the {unit} frequency must be a number, not {period!r}.")
    if not 0 <= float(period) < math.inf:
        raise ValueError(
            f"{owner}: the {unit} frequency is {period}, but cannot be negative or infinite. "
            "Use a positive number, or 0 to switch it off."
        )
    if unit == "budget" and float(period) >= 1:
        raise ValueError(f"{owner}: budget is a share of the time, below 1, not {period}.")
    if whole and not (isinstance(period, Integral) or float(period).is_integer()):
        raise ValueError(f"{owner}: the {unit} frequency must be a whole number, not {period}.")
    return int(float(period)) if whole else float(period)


def checked_priority(owner: str, priority: Any) -> Any:
    if isinstance(priority, str) and priority.upper() in PRIORITIES:
        return PRIORITIES[priority.upper()]
    if not isinstance(priority, Real):
        raise ValueError(
            f"{owner}: priority {priority!r} is neither a number nor one of "
            f"{', '.join(PRIORITIES)}."
        )
    return priority


def checked_count(owner: str, name: str, count: Any, least: int = 1) -> int:
    if isinstance(count, float) and count.is_integer():  # As 1e3 is.
        count = int(count)
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise ValueError(f"{owner}: {name} must be a whole number from {least} up, not {count!r}.")
    return int(count)


def checked_number(owner: str, name: str, number: T) -> T:
    if not hasattr(number, "__float__"):
        raise TypeError(f"{owner}: {name} must be a number, not {number!r}.")
    return number


def checked_choice(owner: str, name: str, choice: T, choices: Sequence[Any]) -> T:
    if choice not in choices:
        raise ValueError(
            f"{owner}: {name} must be one of {', '.join(map(repr, choices))}, not {choice!r}."
        )
    return choice
