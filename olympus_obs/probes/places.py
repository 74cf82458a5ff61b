"""Where in the program a call was made, as the stack shows it."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType

from .events import Place

_MOST_PLACES = 1024
# By the ids of the code objects, since hashing one is slow. The entry keeps them alive.
_places: dict[tuple[int, ...], tuple[Place, list[CodeType]]] = {}


@functools.lru_cache(maxsize=256)
def _jumps_back(code: CodeType) -> list[tuple[int, int]]:
    jumps = (each for each in dis.get_instructions(code) if "JUMP_BACKWARD" in each.opname)
    return [(jump.argval, jump.offset) for jump in jumps]


def place() -> Place:
    """That of the call which the probe under way is reading."""
    codes, offsets = [], []
    frame: FrameType | None = sys._getframe(3)  # Above the probe's reader and `Stream.emit`.
    while frame is not None:
        codes.append(frame.f_code)
        offsets.append(frame.f_lasti)
        frame = frame.f_back
    if (known := _places.get(key := (*map(id, codes), *offsets))) is None:
        loops = frozenset(
            (id(code), start)
            for code, offset in zip(codes, offsets, strict=True)
            for start, end in _jumps_back(code)
            if start <= offset <= end
        )
        if len(_places) == _MOST_PLACES:
            _places.clear()
        # Once Python has specialized a call, it shows another offset for the same place.
        lines = tuple(map(_line_of, codes, offsets))
        known = _places[key] = Place(hash(lines), loops), codes
    return known[0]


def _line_of(code: CodeType, offset: int) -> object:
    return id(code), next(itertools.islice(code.co_positions(), offset // 2, None), None)
