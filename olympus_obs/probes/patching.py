"""Putting a probe in the place of one of torch's functions, and taking it out again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from . import private

Function = Callable[..., Any]
#: It puts some probes in place, and leaves on the stack what removes them.
Installer = Callable[[ExitStack], None]

#: The functions that this version of torch lacks, and that therefore have no probe.
MISSING: set[str] = set()


@functools.cache  # torch.jit knows a probe by its id, so a probe has to outlive its removal.
def _made(original: Function, make: Function, *args: Any) -> Function:
    probe: Function = make(original, *args)
    private.never_compile(probe)
    functools.update_wrapper(probe, original)
    private.script_as(probe, original)
    return probe


def _restore(owner: Any, attribute: str, probe: Function, own: Function | None) -> None:
    if vars(owner).get(attribute) is not probe:  # Someone has wrapped it since. It passes calls on.
        return
    if own is None:
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, own)


def patch(undo: ExitStack, owner: Any, attribute: str, make: Function, *args: Any) -> None:
    """Replaces `owner.attribute` by `make(original, *args)`.

    While torch.compile reads that function, it must find nothing there but the original's call.
    """
    if (original := getattr(owner, attribute, None)) is None:
        MISSING.add(attribute)
        return
    probe = _made(original, make, *args)
    if isinstance(owner, ModuleType):  # Pickle looks a function up by these.
        probe.__module__, probe.__qualname__ = owner.__name__, attribute
    undo.callback(_restore, owner, attribute, probe, vars(owner).get(attribute))
    setattr(owner, attribute, probe)


def subclasses(base: type) -> Iterator[type]:
    """With `base` itself."""
    yield base
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield from subclasses(kind)


def patch_overrides(undo: ExitStack, base: type, makers: dict[str, Function]) -> None:
    """Patches methods in `base` and in each subclass that overrides them, now or later."""

    def patch_class(kind: type, /, **options: Any) -> None:
        for attribute in makers.keys() & vars(kind).keys():
            patch(undo, kind, attribute, makers[attribute])

    for kind in set(subclasses(base)):
        patch_class(kind)
    hook: Any = classmethod(patch_class)
    undo.callback(_restore, base, "__init_subclass__", hook, None)
    base.__init_subclass__ = hook  # type: ignore[method-assign]
