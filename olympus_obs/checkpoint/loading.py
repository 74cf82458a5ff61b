"""Loading a checkpoint into the objects: first every check, and only then any change."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.randomness import restore_random
from ..observers.host import Host
from ..observers.saving import describe
from ..packing import pack, unpack
from ..problems import say, warn
from ..ranks import Ranks
from ..runs.checkpoints import read_checkpoint
from ..runs.formatting import printable
from .edits import Edits
from .objects import Objects, without_accelerate
from .together import together


class LoopChanges:
    """What the loop changed since the script built its objects: frozen parameters, added groups.

    A resume makes those changes again, and no others, so what was edited in the script stands. In
    mid-epoch the top of the epoch's body runs again and may make some of them itself. So it first
    meets things as they stood there, and the rest is restored after it.

    A layout is `{"trainable": {(object, key): flag}, "groups": {optimizer: count}}`.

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


class Loading:
    def __init__(self, objects: Objects, changes: LoopChanges) -> None:
        self._objects, self._changes = objects, changes
        self._unfinished: tuple[Path, int] | None = None
        #: The script's new settings, which replace those of the checkpoint that is resumed.
        self.edits: Edits | None = None

    def check(self, path: Path, contents: Mapping[str, Any], ranks: Ranks) -> None:
        """Raises on all ranks if the checkpoint does not fit the objects of one."""
        with together(ranks, "checking a checkpoint"):
            self._check_fit(path, contents, ranks.rank)
        with together(ranks, "checking the frozen parameters"):
            for name, checksums in contents.get("left_out", {}).items():
                if name in self._objects.modules:
                    self._objects.left_out_values(name, checksums, path)

    def _check_fit(self, path: Path, contents: Mapping[str, Any], rank: int) -> None:
        objects, states = self._objects, self._objects.saved_states(contents, rank)
        left_out = contents.get("left_out", {})
        for name in objects.by_name:
            problem = objects.misfit(name, states, left_out.get(name, ()))
            if not problem and name in objects.optimizers:
                problem = self._changes.misfit(name, states[name], contents.get("loop_changes"))
            if problem:
                raise ValueError(
                    f"{path} does not fit {name!r}: {problem}. Nothing was changed. Build what "
                    "was saved, use another folder, or pass resume=False."
                )

    def load(
        self, path: Path, contents: Mapping[str, Any], rank: int, but: Collection[Any] = ()
    ) -> None:
        self._unfinished = None
        self._objects.load(
            self._states(contents, rank, to_top=False), path, but, contents.get("devices")
        )
        self._objects.load_gradients(contents, rank)

    def load_weights(self, path: Path, contents: Mapping[str, Any], rank: int) -> None:
        """Outside a resume, where what is frozen stays the script's own affair."""
        changes = contents.get("loop_changes")
        states = self._objects.saved_states(contents, rank)
        if changes is not None:
            self._changes.add_groups(changes, states, changes["layout"]["groups"])
        self._objects.load(states, path, devices=contents.get("devices"))

    def restore(self, path: Path, contents: Mapping[str, Any], observers: Host) -> None:
        """The list, the objects and the random generators."""
        clock, rank = observers.clock, observers.ranks.rank
        for name in self._objects.loaders_in_use():
            warn(
                f"An iterator of {name!r} was made before the checkpoint was loaded, so it starts "
                "from the top. Call start_or_resume() before iter()."
            )
        differences = observers.load_state_dict(contents["observers"], strict=False)
        differences["unexpected"] += self._objects.unused_among(contents["objects"])
        with together(observers.ranks, "loading a checkpoint"):
            self._load_for_resume(path, contents, rank)
        for optimizer in self._objects.optimizers.values() if clock.global_step else ():
            # Or a scheduler whose first step comes next would warn that the optimizer made none.
            vars(without_accelerate(optimizer))["_opt_called"] = True
        if rank < len(contents["ranks"]):
            restore_random(
                unpack(contents["ranks"][rank]["random"]), [self._objects.held_generators]
            )
        if rank == 0:
            if any(differences.values()):
                warn(f"{path} was saved with other observers or objects: {describe(differences)}.")
            where = f"epoch {clock.current_epoch}, " * bool(clock.current_epoch)
            where += f"batch {clock.batch}, " * bool(clock.batch and clock.has_epochs)
            say(
                printable(f"Resuming after {where}step {clock.global_step}, from {path}"),
                sys.stderr,
            )

    def _load_for_resume(self, path: Path, contents: Mapping[str, Any], rank: int) -> None:
        """If the top of the epoch's body may repeat its changes, those wait for another `load`."""
        changes = contents.get("loop_changes")
        if not (changes and changes["top"]):
            self.load(path, contents, rank)
            self._changes.note_top()
            return
        self._objects.load(
            self._states(contents, rank, to_top=True), path, devices=contents.get("devices")
        )
        self._unfinished = path, rank

    @property
    def unfinished(self) -> bool:
        """Whether the objects stand as at the top of the epoch, and not as at the checkpoint."""
        return self._unfinished is not None

    def finish(self) -> None:
        """Loads what a resume held back. No optimizer may step before this."""
        if self._unfinished is not None:
            (path, rank), self._unfinished = self._unfinished, None
            states = self._states(read_checkpoint(path), rank, to_top=False)
            held_back = (*self._objects.optimizers, *self._objects.schedulers)
            self._objects.load({name: states[name] for name in held_back}, path)

    def abandon(self) -> None:
        self._unfinished = None

    def _states(self, contents: Mapping[str, Any], rank: int, *, to_top: bool) -> dict[str, Any]:
        states = self._objects.saved_states(contents, rank)
        states = self.edits.applied_to(states) if self.edits else states
        return self._changes.restore(contents.get("loop_changes"), states, to_top=to_top)
