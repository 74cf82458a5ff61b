"""Accumulators under names that are not known beforehand."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, Mapping
from typing import Any, Generic, Self

from .accumulator import Accumulator
from .moving import A
from .stage import Stage


class ByName(Accumulator, Generic[A]):
    """An accumulator for each name, made at its first use. Ranks need not have the same names.

    Args:
        empty: Makes one of the accumulators.

    Example:
        by_source = ByName(Mean)
        by_source["books"].add(losses)
        {name: mean.result() for name, mean in by_source.items()}
    """

    def __init__(self, empty: Callable[[], A]) -> None:
        if not callable(empty):
            raise TypeError("ByName takes what makes an accumulator, as in ByName(Mean).")
        self._empty = empty
        self._parts: dict[Any, A] = {}

    def __getitem__(self, name: Any) -> A:
        if name not in self._parts:
            if hasattr(name, "item"):  # Equal tensors would be different keys.
                return self[name.item()]
            self._parts[name] = self._empty()
        return self._parts[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts)

    def get(self, name: Any) -> A | None:
        """The accumulator for `name`, if that has been used."""
        return self._parts.get(name)

    def items(self) -> ItemsView[Any, A]:
        """The names and their accumulators."""
        return self._parts.items()

    def merge(self, other: Self) -> None:
        for name, part in other.items():
            self[name].merge(part)

    def stages(self) -> Iterator[Stage]:
        return (stage for part in self._parts.values() for stage in part.stages())

    def keeps_samples(self) -> bool:
        return self._empty().keeps_samples()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, saved in state.items():
            self[name].load_state_dict(saved)
