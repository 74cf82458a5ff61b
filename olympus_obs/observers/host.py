"""A list as its observers see it, and the link from them to it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from ..ranks import Ranks
from .view import Clock, RunView

_LINK = "_Observer__link"


class Host(Protocol):
    """The part of `ObserverList` that is meant for observers. It is documented there."""

    task: Any
    name: str | None
    clock: Clock
    run: RunView
    ranks: Ranks

    @property
    def parameters(self) -> Any: ...
    @property
    def stop_reason(self) -> str | None: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __contains__(self, item: object) -> bool: ...
    def __getitem__(self, key: str | int) -> Any: ...
    def value(self) -> dict[str, Any]: ...
    def read_values(self, reader: str | None = None, *, quick: bool = False) -> dict[str, Any]: ...
    def value_modes(self, *, chosen: bool = False) -> dict[str, str]: ...
    def publish(self, **values: Any) -> None: ...
    def announce(self, values: Mapping[str, Any]) -> None: ...
    def annotate(self, **facts: Any) -> None: ...
    def sync(self, point: str = ...) -> None: ...
    def wait_for_device(self, *, read: bool = False) -> None: ...
    def request_safe_point(self) -> None: ...
    def request_stop(
        self, reason: str, *, status: str = ..., error: BaseException | None = None
    ) -> None: ...
    def broadcast_event(self, event_name: str, task: Any, step: Any, *args: Any) -> None: ...
    def call_as_hook(self, observer: Any, function: Callable[[], object]) -> None: ...
    def set_totals(self, **totals: Any) -> None: ...
    def watch_objects(self, objects: Iterable[Any]) -> None: ...
    def replan(self) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> dict[str, list[str]]: ...


class Link:
    """Weak, so that a list and its observers form no cycle and a dropped list frees its model."""

    def __init__(self, host: Host) -> None:
        self.host: Callable[[], Any] = weakref.ref(host)

    def attach(self, observer: object) -> None:
        object.__setattr__(observer, _LINK, self)

    def detach(self, observer: object) -> None:
        object.__delattr__(observer, _LINK)

    def strengthen(self, host: Host) -> None:
        """From now on, the observers that are still in use keep the list alive."""
        self.host = lambda: host

    def __reduce__(self) -> tuple[type[Link], tuple[Any]]:
        return Link, (self.host(),)


def link_of(observer: object) -> Link | None:
    return getattr(observer, _LINK, None)


class HostAttribute:
    """`Observer.observers`. An observer that sets an attribute of that name keeps its own."""

    def __get__(self, observer: Any, owner: type | None = None) -> Any:
        try:
            return observer._Observer__link.host()
        except AttributeError:
            raise AttributeError("An observer has `observers` once it is in a list.") from None
