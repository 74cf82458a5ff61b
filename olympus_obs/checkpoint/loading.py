"""Loading a checkpoint into the objects: first every check, and only then any change."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..data.randomness import restore_random
from ..observers.host import Host
from ..observers.saving import describe
from ..packing import unpack
from ..problems import say, warn
from ..ranks import Ranks
from ..runs.checkpoints import read_checkpoint
from ..runs.formatting import printable
from .loop_changes import LoopChanges
from .objects import Objects, without_accelerate
from .together import together


class Loading:
    def __init__(self, objects: Objects, changes: LoopChanges) -> None:
        self._objects, self._changes = objects, changes
        self._unfinished: tuple[Path, int] | None = None
        self._hooks: list[Any] = []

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
        self.abandon()
        self._objects.load(self._states(contents, rank, to_top=False), path, but)

    def load_weights(self, path: Path, contents: Mapping[str, Any], rank: int) -> None:
        """Outside a resume, where what is frozen stays the script's own affair."""
        changes = contents.get("loop_changes")
        states = self._objects.saved_states(contents, rank)
        if changes is not None:
            self._changes.add_groups(changes, states, changes["layout"]["groups"])
        self._objects.load(states, path)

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
            restore_random(unpack(contents["ranks"][rank]["random"]))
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
        self._objects.load(self._states(contents, rank, to_top=True), path)
        self._unfinished = path, rank
        # A loop without batches() does not tell where its top ends, but no step may come first.
        for optimizer in self._objects.optimizers.values():
            hook = without_accelerate(optimizer).register_step_pre_hook(lambda *_: self.finish())
            self._hooks.append(hook)

    @property
    def unfinished(self) -> bool:
        """Whether the objects stand as at the top of the epoch, and not as at the checkpoint."""
        return self._unfinished is not None

    def finish(self) -> None:
        """Loads what a resume held back. An optimizer may be running its hooks."""
        if self._unfinished is not None:
            (path, rank), self._unfinished = self._unfinished, None
            states = self._states(read_checkpoint(path), rank, to_top=False)
            held_back = (*self._objects.optimizers, *self._objects.schedulers)
            self._objects.load({name: states[name] for name in held_back}, path)

    def abandon(self) -> None:
        self._unfinished = None
        while self._hooks:
            self._hooks.pop().remove()

    def _states(self, contents: Mapping[str, Any], rank: int, *, to_top: bool) -> dict[str, Any]:
        states = self._objects.saved_states(contents, rank)
        return self._changes.restore(contents.get("loop_changes"), states, to_top=to_top)
