"""What goes into a checkpoint, and which of the earlier ones it spares."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

from ..data.randomness import capture_random
from ..observers.host import Host
from ..observers.saving import joined_ranks
from ..observers.view import Clock
from ..packing import pack
from ..ranks import Ranks
from ..runs.checkpoints import entries_in, file_name
from ..runs.folder import RunFolder
from ..runs.info import jsonable
from .changes import ScriptChanges
from .finite import FiniteWeights
from .frozen import FrozenWeights
from .loop_changes import LoopChanges
from .objects import Objects
from .start import Start, is_foreign
from .store import CheckpointStore, Payload, copied, kept_for_good
from .together import gathered_by_first, together, unlike_first_rank

#: Scores and file names, the best first.
Best = list[tuple[float, str]]


def trial_text(observers: Host) -> str | None:
    trial = observers.run.trial
    return None if trial is None else json.dumps(jsonable(trial.parameters), sort_keys=True)


class Saver:
    def __init__(
        self,
        objects: Objects,
        changes: LoopChanges,
        script: ScriptChanges,
        store: CheckpointStore,
        keep_every: int | None,
    ) -> None:
        self._objects, self._changes, self._script = objects, changes, script
        self._store, self._keep_every = store, keep_every
        self._frozen, self._finite = FrozenWeights(objects.modules), FiniteWeights(objects.modules)
        #: Files that stay although no rule of this run keeps them.
        self.kept: list[str] = []
        self._origin: dict[str, Any] | None = None
        self._serial = 0

    def note_start(self, observers: Host, trainable_only: bool) -> None:
        """Things as the script built them, before any checkpoint is loaded."""
        self.kept, self._origin = [], None
        self._objects.check_ranks(observers.ranks)
        self._changes.note_start()
        self._script.note_start(observers)
        if trainable_only:
            self._frozen.note_start()

    def take_over(self, start: Start, folder: Path, best: Best, ranks: Ranks) -> Best:
        """Notes the files that a restored run keeps for good, and gives its best ones."""
        self._origin = start.origin
        entries = ranks.on_first("listing the checkpoints", lambda: entries_in(folder))
        if not is_foreign(start, folder):
            self.kept += start.contents.get("kept", [])
            if (period := start.contents.get("keep_every")) != self._keep_every:
                self.kept += kept_for_good(entries, period)
        names = {entry.path.name for entry in entries}
        return [(score, name) for score, name in best if name in names or not start.chosen]

    def open(self, folder: Path, ranks: Ranks, anew: bool) -> None:
        """After any checkpoint is loaded. `anew` says whether `note_start` came before."""
        if anew:
            self._finite.note_start()
            self._script.remember_objects()
        self._store.reset()
        last = ranks.on_first("numbering the checkpoints", lambda: entries_in(folder)[-1:])
        self._serial = last[0].serial if last else 0

    def take_states(self, observers: Host, folder: RunFolder | None) -> tuple[dict[str, Any], bool]:
        """The objects' states, and whether all ranks' weights are finite."""
        with together(observers.ranks, "taking the objects' state"):
            self._store.check(wait=True)
            if folder is not None:
                folder.check_claim()
            states = self._objects.states()
        return states, self._finite.check(states, observers)

    def next_name(self, clock: Clock, mark: str) -> str:
        self._serial += 1
        return file_name(self._serial, clock.epoch, clock.batch, clock.global_step, mark)

    def payload(self, states: dict[str, Any], best: Best, observers: Host) -> Payload:
        """Everything that a checkpoint holds. docs/checkpoints.md describes each key."""
        ranks, clock = observers.ranks, observers.clock
        left_out = self._frozen.leave_out(states)
        states, sharded = self._objects.without_sharded(states)
        with together(ranks, "taking the list's state"):
            state = pack(observers.state_dict(), "The list", copy=False, host=True)
        own = {
            "random": pack(capture_random(), "The random generators"),
            "objects": {},
            "loaders": pack(self._script.loaders, "The loaders"),
        }
        if ranks.size > 1:
            own["objects"] = unlike_first_rank(self._objects.own_parts(states), ranks)
        everyone = gathered_by_first((own, state), ranks)
        # A loop that sends only batches has no epochs, although the clock cannot tell.
        in_epoch = clock.has_epochs and (clock.epoch_open or clock.epoch or clock.epoch_length)
        contents = {
            "objects": states,
            "observers": joined_ranks([state for _, state in everyone]),
            "ranks": [own for own, _ in everyone],
            "best": best,
            "trial": trial_text(observers),
            "settings": self._script.state_dict(),
            "left_out": left_out,
            "loop_changes": self._changes.state_dict(bool(in_epoch and clock.batch)),
            "keep_every": self._keep_every,
            "kept": list(dict.fromkeys(self.kept)),
            "origin": self._origin,
        }
        any_sharded = any(ranks.gather("looking for sharded tensors", bool(sharded)))
        return Payload(contents, sharded if any_sharded else None)

    def write(self, path: Path, payload: Payload, background: bool, observers: Host) -> None:
        ranks, spared = observers.ranks, {*self.kept, *(n for _, n in payload.contents["best"])}
        if not background:
            self._store.write(path, payload, spared, ranks)
            return
        with together(ranks, "copying a checkpoint"):
            copy = copied(payload, ranks.rank)
        self._store.write_in_background(path, copy, spared, ranks, partial(_on_failure, observers))


def _on_failure(observers: Host) -> None:
    """From the writing thread. A stop brings all ranks to a save, where they raise."""
    if observers.ranks.size > 1:
        observers.request_stop("a checkpoint could not be written")
    else:
        observers.request_safe_point()
