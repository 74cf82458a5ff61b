"""What goes into a checkpoint, writing it now or in the background, and deleting old ones."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..data.holders import generators_of_the_loop
from ..data.randomness import capture_random
from ..masking import masked
from ..observers.host import Host
from ..observers.saving import joined_ranks
from ..observers.view import Clock
from ..packing import pack
from ..ranks import Ranks
from ..runs.checkpoints import (
    Entry,
    delete_checkpoint,
    entries_in,
    entry_of,
    file_name,
    write_checkpoint,
)
from ..runs.folder import RunFolder
from ..runs.info import jsonable
from .changes import ScriptChanges
from .exactness import Exactness
from .loading import LoopChanges
from .objects import Objects
from .start import Start, is_foreign
from .tensors import host_copy, same_state
from .together import gathered_by_first, together, unlike_first_rank
from .weights import FiniteWeights, FrozenWeights


class Payload(NamedTuple):
    #: What the checkpoint's file holds. It is complete only on rank 0.
    contents: dict[str, Any]
    #: This rank's sharded tensors, by their keys; None if no rank has any.
    sharded: dict[str, Any] | None


def kept_for_good(entries: Collection[Entry], keep_every: int | None) -> list[str]:
    """The newest file of each multiple of `keep_every` updates."""
    return list({e.step: e.path.name for e in entries if _is_multiple(e, keep_every)}.values())


def _is_multiple(entry: Entry, keep_every: int | None) -> bool:
    return bool(keep_every and entry.resumable and entry.step and entry.step % keep_every == 0)


class Retention:
    """Which files stay. It lists the folder once, so a save costs the same however many do."""

    def __init__(self, folder: Path, keep_last: int, keep_every: int | None) -> None:
        self._keep_last, self._keep_every = keep_last, keep_every
        self._last: OrderedDict[str, Entry] = OrderedDict()  # The newest of each position.
        self._multiples: dict[int, Entry] = {}
        self._others: set[Entry] = set()
        for entry in entries_in(folder):
            self._add(entry)

    def _add(self, entry: Entry) -> None:
        displaced: list[Entry | None] = [entry]
        if _is_multiple(entry, self._keep_every):
            displaced.append(self._multiples.get(entry.step))
            self._multiples[entry.step] = entry
        if entry.resumable:
            displaced.append(self._last.pop(entry.position, None))
            self._last[entry.position] = entry
            if len(self._last) > self._keep_last:
                displaced.append(self._last.popitem(last=False)[1])
        for old in filter(None, displaced):
            if old not in (self._last.get(old.position), self._multiples.get(old.step)):
                self._others.add(old)

    def prune(self, newest: Path, spared: Collection[str]) -> None:
        """After `newest` was written. It deletes only our own files."""
        entry = entry_of(newest)
        assert entry is not None
        self._add(entry)
        for old in [e for e in self._others if e != entry and e.path.name not in spared]:
            delete_checkpoint(old.path)
            self._others.remove(old)


class CheckpointStore:
    """At most one write is under way. Its failure is raised by the next `check`."""

    def __init__(self, directory: Path, keep_last: int, keep_every: int | None) -> None:
        self._directory, self._limits = directory, (keep_last, keep_every)
        self._retention: Retention | None = None
        self._pending: Future[None] | None = None

    def reset(self) -> None:
        """For a new run, whose folder may be another, or may have changed."""
        self._retention = None

    def write(self, path: Path, payload: Payload, spared: Collection[str], ranks: Ranks) -> None:
        if payload.sharded is None:
            commit = partial(self._commit, path, payload.contents, spared)
            ranks.on_first("writing a checkpoint", commit)
        else:
            self._write_sharded(path, payload, spared, self._writers(ranks, False))

    def write_in_background(
        self,
        path: Path,
        copy: Payload,
        spared: Collection[str],
        ranks: Ranks,
        failed: Callable[[], None],
    ) -> None:
        """`copy` comes from `copied`."""
        if copy.sharded is not None:
            job = partial(self._write_sharded, path, copy, spared, self._writers(ranks, True))
        elif ranks.rank == 0:
            job = partial(self._commit, path, copy.contents, spared)
        else:
            return
        pool = ThreadPoolExecutor(1, "olympus_obs checkpoint")
        self._pending = pool.submit(job)
        self._pending.add_done_callback(lambda future: failed() if future.exception() else None)
        pool.shutdown(wait=False)

    def _writers(self, ranks: Ranks, background: bool) -> Ranks:
        from .shards import writing_ranks

        return writing_ranks(ranks, self._directory, background)

    def _write_sharded(
        self, path: Path, payload: Payload, spared: Collection[str], writers: Ranks
    ) -> None:
        from .shards import write_shards

        try:
            checksums = write_shards(path, payload.sharded or {}, writers)
            contents = payload.contents | {"shards": checksums}
            writers.on_first("writing a checkpoint", lambda: self._commit(path, contents, spared))
        except Exception:
            if writers.rank == 0 and not path.exists():
                delete_checkpoint(path)
            raise

    def _commit(self, path: Path, contents: Mapping[str, Any], spared: Collection[str]) -> None:
        retention = self._retention or Retention(path.parent, *self._limits)
        self._retention = None  # After an error or a Ctrl-C, only the folder knows what it holds.
        write_checkpoint(path, contents)
        retention.prune(path, spared)
        self._retention = retention

    def wait(self) -> None:
        if self._pending is not None:
            wait([self._pending])

    def check(self, *, wait: bool) -> None:
        if self._pending is not None and (wait or self._pending.done()):
            self.wait()
            pending, self._pending = self._pending, None
            pending.result()


def copied(payload: Payload, rank: int) -> Payload:
    """What this rank has to write, safe from the loop's next steps."""
    objects = host_copy(payload.contents["objects"]) if rank == 0 else {}
    return Payload(payload.contents | {"objects": objects}, host_copy(payload.sharded))


def holds_already(path: Path, payload: Payload, ranks: Ranks) -> bool:
    """Whether the checkpoint at `path` differs from `payload` in nothing but the time spent."""
    same = False
    with suppress(Exception):  # Whatever is wrong with the old file, a new one mends it.
        if ranks.rank or _same_file(path, payload.contents):
            if payload.sharded is None:
                same = True
            else:
                from .shards import Shards

                same = Shards(path).hold(payload.sharded)
    return all(ranks.gather("comparing with the last checkpoint", same))


def _same_file(path: Path, contents: Mapping[str, Any]) -> bool:
    saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    saved["observers"]["clock"] = contents["observers"]["clock"]
    small_first = sorted(contents, key=lambda key: key == "objects")
    return all(same_state(contents[key], saved[key]) for key in small_first)


#: Scores and file names, the best first.
Best = list[tuple[float, str]]


def trial_text(observers: Host) -> str | None:
    trial = observers.run.trial
    return None if trial is None else json.dumps(masked(jsonable(trial.parameters)), sort_keys=True)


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
        self._objects.note_secrets()
        held = self._objects.held_generators
        held.clear()
        held.update(generators_of_the_loop(self._objects.modules))
        if not any(each is held for each in observers.run.generators):
            observers.watch_objects([held])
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

    def payload(
        self, states: dict[str, Any], best: Best, observers: Host, exactness: Exactness
    ) -> Payload:
        """Everything that a checkpoint holds."""
        ranks, clock = observers.ranks, observers.clock
        devices, gradients = self._objects.devices(states), exactness.gradients(observers)
        left_out = self._frozen.leave_out(states)
        states, sharded = self._objects.without_sharded(states)
        with together(ranks, "taking the list's state"):
            state = pack(observers.state_dict(), "The list", copy=False, host=True)
        own = {
            "random": pack(capture_random([self._objects.held_generators]), "The generators"),
            "objects": {},
            "loaders": pack(self._script.loaders, "The loaders"),
        }
        if ranks.size > 1:
            own["objects"] = unlike_first_rank(self._objects.own_parts(states), ranks)
            own["gradients"] = unlike_first_rank(gradients, ranks)
        everyone = gathered_by_first((own, state), ranks)
        # A loop that sends only batches has no epochs, although the clock cannot tell.
        in_epoch = clock.has_epochs and (clock.epoch_open or clock.epoch or clock.epoch_length)
        contents = {
            "objects": states,
            "observers": joined_ranks([state for _, state in everyone]),
            "ranks": [own for own, _ in everyone],
            "best": best,
            "trial": trial_text(observers),
            "settings": self._script.state_dict(observers),
            "devices": devices,
            "gradients": gradients,
            "longest_update": exactness.longest_update,
            "carried": exactness.carried.moved,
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
