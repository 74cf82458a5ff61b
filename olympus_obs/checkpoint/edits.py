"""Putting an edited setting of an optimizer or a scheduler in force at a resume.

The saved states hold the old settings, so they are patched before they are loaded. A rate that a
schedule moves from step to step goes on from where it was, in proportion to an edited rate. One
that is a function of the step, as a cosine is, takes the value that the new schedule has there.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from ..packing import pack
from ..problems import no_warnings
from .objects import Objects, without_accelerate
from .settings import Pairs, flat_settings, schedulers_of

_INCREMENTAL = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.ReduceLROnPlateau,
)
#: The entries of a parameter group from which a scheduler starts.
_SCHEDULED = {"lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}
#: Settings that need a buffer, which an optimizer makes only at its first step.
_BUFFERED = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg"}


class Edits:
    """`edits` has what differs, by object. The objects must still be as the script built them."""

    def __init__(
        self, objects: Objects, edits: Mapping[str, Pairs], states: Mapping[str, Any]
    ) -> None:
        self._objects, self._edits = objects, edits
        #: The entries to replace: by optimizer for each of its groups, and by scheduler.
        self._groups: dict[str, list[dict[str, Any]]] = {}
        self._schedulers: dict[str, dict[str, Any]] = {}
        for name, optimizer in objects.optimizers.items():
            schedulers = schedulers_of(objects, optimizer)
            if labels := [label for n in (name, *schedulers) for label in edits.get(n, ())]:
                try:
                    self._plan(name, schedulers, states)
                except Exception as error:
                    raise ValueError(
                        f"The script has changed {', '.join(labels)}, which a resume cannot apply: "
                        f"{error}. Nothing was changed. Undo the edit, use another folder, or pass "
                        "resume=False."
                    ) from error
        for name in edits.keys() - {*self._groups, *self._schedulers}:
            if edits[name]:
                raise ValueError(
                    f"The script has changed {', '.join(edits[name])}, which a resume cannot apply "
                    f"since the optimizer of {name!r} has no name of its own in objects. Nothing "
                    "was changed. Undo the edit, use another folder, or pass resume=False."
                )

    def applied_to(self, states: Mapping[str, Any]) -> dict[str, Any]:
        patched = {name: {**states[name], **new} for name, new in self._schedulers.items()}
        for name, patches in self._groups.items():
            groups = list(states[name]["param_groups"])
            for index, patch in enumerate(patches):
                groups[index] = groups[index] | patch
            patched[name] = {**states[name], "param_groups": groups}
        return {**states, **patched}

    def _plan(self, name: str, schedulers: list[str], states: Mapping[str, Any]) -> None:
        optimizer, saved = without_accelerate(self._objects.by_name[name]), states[name]
        groups, edits = optimizer.param_groups, self._edits.get(name, {})
        patches = []
        for index, (group, old) in enumerate(zip(groups, saved["param_groups"], strict=False)):
            prefix = f"{name}.{index}" if len(groups) > 1 else name
            patch = _edited_entries(prefix, group, edits)
            _check_buffers(optimizer, patch, saved["state"])
            if "lr" in patch:
                patch["lr"] = _in_proportion(old["lr"], *edits[f"{prefix}.lr"])
                patch |= {key: group[key] for key in group.keys() & {"initial_lr"}}
            patches.append(patch)
        live = [without_accelerate(self._objects.by_name[each]) for each in schedulers]
        by_step = any(isinstance(s, lr_scheduler.LRScheduler) for s in live) and not all(
            isinstance(s, _INCREMENTAL) for s in live
        )
        moved = any(map(self._edits.get, schedulers)) or any(_SCHEDULED & set(p) for p in patches)
        if by_step and moved:
            if len(live) > 1 or len(groups) != len(saved["param_groups"]):
                raise ValueError("it has several schedulers, or the loop has added a group")
            twin = _stepped_to(live[0], optimizer, states[schedulers[0]])
            for patch, group, old in zip(
                patches, twin.optimizer.param_groups, saved["param_groups"], strict=False
            ):
                same = all(group.get(key) == old.get(key) for key in ("lr", "initial_lr"))
                if "lr" in patch and same and group["lr"]:
                    raise ValueError("its scheduler goes by the lr that it was built with")
                cycled = {"momentum", "betas"} if "max_momentum" in group else set()
                patch |= {key: group[key] for key in group.keys() & {"lr", *cycled}}
            self._schedulers[schedulers[0]] = pack(twin.state_dict(), schedulers[0])
        else:
            rates = [
                (old | new)["lr"] for old, new in zip(saved["param_groups"], patches, strict=False)
            ]
            for each in schedulers:
                self._schedulers[each] = self._scheduler_patch(each, states[each], rates)
        self._groups[name] = pack(patches, name)

    def _scheduler_patch(self, name: str, saved: Any, rates: list[Any]) -> dict[str, Any]:
        built = self._objects.state(name)
        patch = _edited_entries(name, built, self._edits.get(name, {}))
        for key, values in {"base_lrs": built.get("base_lrs"), "_last_lr": rates}.items():
            if isinstance(saved.get(key), list) and values:
                patch[key] = [*values, *saved[key][len(values) :]]
        return patch


def _edited_entries(prefix: str, entries: Mapping[str, Any], edits: Pairs) -> dict[str, Any]:
    return {
        key: value
        for key, value in entries.items()
        if not edits.keys().isdisjoint(flat_settings(prefix, {key: value}))
    }


def _in_proportion(rate: Any, old: float, new: float) -> Any:
    if isinstance(rate, float | int) and rate == old:
        return new
    if not old:
        raise ValueError("the rate has moved since, and is no multiple of the old lr")
    return rate * (new / old)


def _check_buffers(optimizer: Optimizer, patch: Mapping[str, Any], state: Any) -> None:
    needs = _BUFFERED | (
        {"momentum": "momentum_buffer"} if "centered" in optimizer.defaults else {}
    )
    for key, buffer in needs.items():
        if patch.get(key) and any(buffer not in each for each in state.values()):
            raise ValueError(f"{key} needs a buffer that the saved optimizer lacks")


def _stepped_to(scheduler: Any, optimizer: Optimizer, saved: Mapping[str, Any]) -> Any:
    """A copy of `scheduler` and its optimizer, after as many steps as the saved one had."""

    def steps_of(state: Mapping[str, Any]) -> int:
        return (
            int(state["last_epoch"]) if "last_epoch" in state else steps_of(state["_schedulers"][0])
        )

    shared: dict[int, Any] = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    twin = copy.deepcopy(scheduler, shared | {id(optimizer.state): {}})
    if (steps := steps_of(saved) - steps_of(scheduler.state_dict())) < 0:
        raise ValueError("its scheduler is past the checkpoint already")
    with no_warnings():  # The optimizer makes no step in between.
        for _ in range(steps):
            twin.step()
    return twin
