"""Noticing that another thread draws from the global generators, which are about to be wound back.

A generator does not tell who drew from it, so this reads the names in that thread's code.
"""

from __future__ import annotations

import re
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType

from torch.utils.data import DataLoader

from ..problems import is_installed, warn

_MODULES = {"torch", "np", "numpy", "random"}
_DRAW = re.compile(r"rand(?!om$)\w*|shuffle|choices?|sample|permutation|uniform|normal|multinomial")
_OWN_GENERATOR = re.compile(r"generator|rng|Random")

_warned_of: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _is_users(code: CodeType) -> bool:
    return not is_installed(code.co_filename)


def _named_in(frame: FrameType) -> Iterator[object]:
    yield from frame.f_locals.values()
    yield from (frame.f_globals.get(name) for name in frame.f_code.co_names)


def _code_draws(code: CodeType) -> bool:
    keywords = [n for group in code.co_consts if isinstance(group, tuple) for n in group]
    names = {*code.co_names, *code.co_varnames, *code.co_freevars, *map(str, keywords)}
    if _MODULES.isdisjoint(names) or any(map(_OWN_GENERATOR.search, names)):
        return False
    return any(map(_DRAW.fullmatch, code.co_names))


def _draws(frame: FrameType) -> bool:
    """Whether its function, or one that it names, draws; or it holds a loader that shuffles."""
    named = list(_named_in(frame))
    codes = [each.__code__ for each in named if type(each) is type(_draws)]
    loaders = [each for each in named if isinstance(each, DataLoader) and each.generator is None]
    shuffles = any("Random" in type(loader.sampler).__name__ for loader in loaders)
    return shuffles or any(_is_users(code) and _code_draws(code) for code in (frame.f_code, *codes))


def warn_of_drawing_threads() -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is threading.main_thread() or thread in _warned_of or thread.ident not in frames:
            continue
        stack = (frame for frame, _ in traceback.walk_stack(frames[thread.ident]))
        if any(_is_users(frame.f_code) and _draws(frame) for frame in stack):
            _warned_of.add(thread)
            warn(
                f"The thread {thread.name!r} seems to draw from a global random generator. Those "
                "are wound back after each validation, so what it drew meanwhile comes again. "
                "Give it a generator of its own, such as torch.Generator()."
            )
