"""One tqdm bar that is drawn only when told to."""

from __future__ import annotations

import importlib.util
import sys
from contextlib import suppress
from typing import Any, TextIO

from ..problems import say

_SHORTEST_BAR = 16  # With its percentage and borders.


def _in_notebook(stream: TextIO) -> bool:
    return type(stream).__module__.startswith("ipykernel")


def is_interactive(stream: TextIO) -> bool:
    with suppress(AttributeError, ValueError):  # The process may have none, or have closed it.
        return _in_notebook(stream) or stream.isatty()
    return False


class Bar:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._widget = _in_notebook(stream) and importlib.util.find_spec("ipywidgets") is not None
        self._tqdm: Any = None

    def draw(self, position: str, share_done: float | None, details: list[str]) -> None:
        if self._tqdm is None:
            try:  # A new bar does the same, and would raise if that pipe has closed.
                print(end="", flush=True)
            except (OSError, ValueError):
                return
            module = importlib.import_module("tqdm.notebook" if self._widget else "tqdm")
            self._tqdm = module.tqdm(
                total=None if share_done is None else 1,
                file=self._stream,
                bar_format="{desc}",
                desc=position,
                dynamic_ncols=not self._widget,
            )
        bar = self._tqdm
        width = None if self._widget else bar.format_dict["ncols"]
        room = (width or 200) - len(position) - (2 if share_done is None else _SHORTEST_BAR)
        while details and len("  ".join(details)) > room:
            details = details[:-1]
        bar.total, bar.n = (None, 0) if share_done is None else (1, share_done)
        middle = "  " if share_done is None else " {percentage:3.0f}%|{bar}| "
        # As {unit}, because tqdm puts a comma before {postfix}.
        bar.desc, bar.unit, bar.bar_format = (
            position,
            "  ".join(details),
            f"{{desc}}{middle}{{unit}}",
        )
        bar.refresh()

    def close(self) -> None:
        if self._tqdm is not None:
            self._tqdm.close()


def print_above_bars(line: str) -> None:
    from tqdm import tqdm

    # Making tqdm's lock would fix the start method of multiprocessing for the whole process.
    with tqdm.external_write_mode(nolock=True):
        say(line, sys.stdout)
