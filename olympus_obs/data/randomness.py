"""The random generators: Python's, NumPy's, torch's, the accelerators', and a loop's own."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..packing import plain
from .threads import warn_of_drawing_threads


class Order:
    """That of a list, or of an array of indices, which a loop may shuffle in place.

    Each shuffle starts from the last, so the order is as much a random state as a generator's.
    """

    def __init__(self, items: Any) -> None:
        self._items, self._built = items, items.copy()

    def getstate(self) -> Any:
        """Where each item was at first; nothing if none has moved, and None for other items."""
        items, built = self._items, self._built
        if isinstance(items, list):
            items, built = (np.fromiter(map(id, each), np.uint64) for each in (items, built))
        if np.array_equal(items, built):
            return ()
        now, first = np.argsort(items, kind="stable"), np.argsort(built, kind="stable")
        return first[np.argsort(now)] if np.array_equal(items[now], built[first]) else None

    def setstate(self, state: Any) -> None:
        fits = state is not None and len(state) in (0, len(self._built))
        if fits and self.getstate() is not None:
            self._items[:] = [self._built[i] for i in state] if len(state) else self._built


class NamedGenerators(dict[str, "Generator | Order"]):
    """Several as one. A state fits also if the script has gained or lost some of them."""


Generator = (
    torch.Generator | np.random.Generator | np.random.RandomState | random.Random | NamedGenerators
)


def state_of(generator: Generator | Order) -> Any:
    if isinstance(generator, NamedGenerators):
        return {name: state_of(each) for name, each in generator.items()}
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random | Order):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Generator | Order, state: Any) -> None:
    if isinstance(generator, NamedGenerators):
        for name in generator.keys() & state.keys():
            set_state(generator[name], state[name])
    elif isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, random.Random | Order):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def same_random(one: Any, other: Any) -> bool:
    """Whether two results of `state_of` are equal."""
    return bool(plain(one) == plain(other))


def capture_random(generators: Iterable[Generator] = ()) -> dict[str, Any]:
    state: dict[str, Any] = {
        "generators": [state_of(generator) for generator in generators],
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    for name in ("cuda", "xpu"):
        if (backend := getattr(torch, name)).is_initialized():
            state[name] = backend.get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = [torch.mps.get_rng_state()]
    return state


def restore_random(state: Mapping[str, Any], generators: Iterable[Generator] = ()) -> None:
    for generator, saved in zip(generators, state["generators"], strict=False):
        set_state(generator, saved)
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    for name in ("cuda", "xpu", "mps"):
        backend = getattr(torch, name)
        if name in state and backend.is_available():
            for index, saved in enumerate(state[name][: backend.device_count()]):
                # Setting a state, even the same one, reseeds the dropout of cuDNN's RNNs.
                if not torch.equal(backend.get_rng_state(index), saved.cpu()):
                    backend.set_rng_state(saved.cpu(), index)


@contextmanager
def untouched_random(generators: Collection[Generator] = ()) -> Iterator[None]:
    """Whatever is drawn inside, globally or from `generators`, is drawn again afterwards."""
    state = capture_random(generators)
    try:
        yield
        warn_of_drawing_threads()
    finally:
        restore_random(state, generators)
