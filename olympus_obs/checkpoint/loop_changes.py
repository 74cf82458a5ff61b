"""What the loop changed since the script built its objects: frozen parameters, added groups.

A resume makes those changes again, and no others, so what was edited in the script stands. In
mid-epoch the top of the epoch's body runs again and may make some of them itself. So it first
meets things as they stood there, and the rest is restored after it.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..packing import pack
from .objects import Objects


class LoopChanges:
    """A layout is `{"trainable": {(object, key): flag}, "groups": {optimizer: count}}`.

    It lists only the flags that differ from those of the start.
    """

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._trainable: dict[tuple[str, str], bool] = {}
        self._built: dict[str, int] = {}
        self._top: dict[str, Any] = {}

    def _layout(self) -> dict[str, Any]:
        flags = {key: p.requires_grad for key, p in self._objects.parameters().items()}
        return {
            "trainable": {
                k: flag for k, flag in flags.items() if self._trainable.get(k) is not flag
            },
            "groups": {name: len(o.param_groups) for name, o in self._objects.optimizers.items()},
        }

    def note_start(self) -> None:
        self._trainable = {key: p.requires_grad for key, p in self._objects.parameters().items()}
        self._built = self._layout()["groups"]
        self.note_top()

    def note_top(self) -> None:
        """Between two epochs. A scheduler has a rate for each group, so it belongs with them."""
        self._top = {"layout": self._layout(), "schedulers": {}}
        for name in self._objects.schedulers:
            with suppress(Exception):  # The save reports it.
                self._top["schedulers"][name] = pack(self._objects.state(name), name, host=True)

    def state_dict(self, in_epoch: bool) -> dict[str, Any]:
        names = {id(parameter): key for key, parameter in self._objects.parameters().items()}
        added = {
            name: [
                [names.get(id(parameter)) for parameter in group["params"]]
                for group in optimizer.param_groups[self._built[name] :]
            ]
            for name, optimizer in self._objects.optimizers.items()
        }
        layout = self._layout()
        top = self._top if in_epoch and self._top["layout"] != layout else None
        return {"built": dict(self._built), "added": added, "layout": layout, "top": top}

    def misfit(self, name: str, state: Any, saved: Mapping[str, Any] | None) -> str | None:
        """Why an optimizer's saved `state` does not fit, even with the loop's groups added."""
        if not isinstance(state, Mapping) or "param_groups" not in state:
            return "it is no optimizer there"
        groups = self._objects.optimizers[name].param_groups
        here, there = ([len(g["params"]) for g in each] for each in (groups, state["param_groups"]))
        problem = f"its groups have {there} parameters there, and {here} here"
        if len(here) >= len(there):
            built = self._built.get(name, len(here))
            return None if here[: max(built, len(there))] == there else problem
        if saved is None or name not in saved["built"]:
            return problem
        built = saved["built"][name]
        if len(here) < built or here != there[: len(here)]:
            return problem
        known = self._objects.parameters()
        missing = saved["added"][name][len(here) - built :]
        if all(key in known for group in missing for key in group):
            return None
        return f"{problem}, and the loop added parameters that no module in objects has"

    def restore(
        self, saved: Mapping[str, Any] | None, states: Mapping[str, Any], *, to_top: bool
    ) -> dict[str, Any]:
        """Makes the saved changes again, and gives the `states` to load after that.

        With `to_top`, it makes only those from before the epoch of the checkpoint.
        """
        if saved is None:
            return dict(states)
        top = saved["top"] or {"layout": saved["layout"], "schedulers": {}}
        layout = top["layout"] if to_top else saved["layout"]
        parameters = self._objects.parameters()
        for key, flag in (top["layout"]["trainable"] | saved["layout"]["trainable"]).items():
            if key in parameters:
                self._trainable[key] = not flag
                parameters[key].requires_grad_(layout["trainable"].get(key, not flag))
        states = {**states, **top["schedulers"]} if to_top else dict(states)
        self.add_groups(saved, states, layout["groups"])
        for name in self._objects.optimizers.keys() & saved["built"].keys():
            self._built[name] = min(self._built[name], saved["built"][name])
            states[name] = _first_groups(states[name], layout["groups"][name])
        self._top = saved["top"] or self._top
        return states

    def add_groups(
        self, saved: Mapping[str, Any], states: Mapping[str, Any], counts: Mapping[str, int]
    ) -> None:
        """Until each optimizer has its count."""
        parameters = self._objects.parameters()
        for name, optimizer in self._objects.optimizers.items():
            for index in range(len(optimizer.param_groups), counts.get(name, 0)):
                settings = dict(states[name]["param_groups"][index])
                keys = saved["added"][name][index - saved["built"][name]]
                own: list[Any] = [parameters[key] for key in keys]
                if "param_names" in settings:
                    own = list(zip(settings.pop("param_names"), own, strict=True))
                optimizer.add_param_group(settings | {"params": own})


def _first_groups(state: Mapping[str, Any], count: int) -> Any:
    """An optimizer's state dict, without its later groups."""
    groups = state["param_groups"]
    if count >= len(groups):
        return state
    later = {index for group in groups[count:] for index in group["params"]}
    kept = {index: item for index, item in state["state"].items() if index not in later}
    return {**state, "state": kept, "param_groups": groups[:count]}
