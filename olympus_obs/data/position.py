"""The position in an epoch, and how a resumed loader finds it again.

The order of an epoch is drawn when its iterator is made. So a resume puts the generators back
as they were then, makes the iterator, skips, and puts them back as of the checkpoint.
"""

from __future__ import annotations

import copy
import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from ..problems import warn
from . import loaders
from .epochs import EpochSetter, note_epochs, order_of
from .randomness import Generator, capture_random, restore_random, same_random, set_state, state_of
from .samplers import MovedAttributes

#: Tells the observers of an event.
Send = Callable[..., None]


class _Pass:
    """One `batches()` call, from just before its iterator is made."""

    def __init__(self, loader: Any, previous: _Pass | None, random: dict[str, Any]) -> None:
        # Held weakly, or its workers would live as long as the list.
        self.loader = weakref.ref(loader) if isinstance(loader, DataLoader) else lambda: loader
        self.generators = loaders.held_generators(loader)
        self.random = random
        self.random_at_end: dict[str, Any] | None = None
        samplers = loaders.stateful_samplers_of(loader)
        self.samplers_at_start = [copy.deepcopy(sampler.state_dict()) for sampler in samplers]
        self.generators_at_start = state_of(self.generators)
        #: As the loop left them, before the code that precedes the next pass.
        self.generators_left = self.generators_at_start
        self.warm = loaders.is_warm(loader)
        self.batch_size = loaders.batch_size_of(loader)
        #: The samples that were taken with another batch size, before a resume.
        self.offset = 0
        # Whether the loop uses the last epoch's loader again, or makes a new one.
        self.same_loader = previous is None or previous.loader() is loader
        #: For each generator, whether it goes on from the last epoch or is made or seeded anew.
        self.carried = {
            path: same_random(state, previous.generators_left.get(path))
            for path, state in self.generators_at_start.items()
            if previous is not None
        }

    def state_dict(self) -> dict[str, Any]:
        loader: Any = self.loader()
        return {
            "random": self.random,
            "random_at_end": self.random_at_end,
            "samplers_at_start": self.samplers_at_start,
            "generators_at_start": self.generators_at_start,
            "generators": state_of(self.generators),
            "samplers": [each.state_dict() for each in loaders.stateful_samplers_of(loader)],
            "warm": self.warm,
            "batch_size": self.batch_size,
            "offset": self.offset,
            "warm_now": loaders.is_warm(loader),
            "same_loader": self.same_loader,
            "carried": self.carried,
            "own": loader.state_dict() if loaders.keeps_own_state(loader) else None,
        }


def _with_paths(saved: dict[str, Any], loader: Any) -> dict[str, Any]:
    """A saved pass. Older ones list only the `generator` of a loader and of its samplers."""
    if "carried" in saved:
        return saved
    held = loaders.held_generators(loader)
    paths = [path for path in held if re.fullmatch(r"(\.(batch_)?sampler)*\.generator", path)]
    same = saved["same_generators"]
    by_path = {
        key: dict(zip(paths, saved[key], strict=False))
        for key in ("generators", "generators_at_start")
    }
    carried = {} if same is None else dict.fromkeys(paths, same)
    return saved | by_path | {"carried": carried, "samplers": []}


def _skip(loader: Any, batches: Iterator[Any], count: int, send: Send) -> None:
    unloaded = loaders.unloaded_batches(loader, batches)
    done = 0
    for done, _ in enumerate(itertools.islice(unloaded or batches, count), 1):
        if unloaded is None:
            send("side_work", "skipping to the checkpoint", done, count)
    if done < count:
        warn(
            f"The checkpoint is {count} batches into its epoch, but the loader has only "
            f"{done}. The data has changed, so this resume is not exact."
        )


def _in_new_batches(loader: Any, saved: Mapping[str, Any], taken: int) -> tuple[int, int]:
    """The samples to leave out, and then the batches to skip, if the batch size has changed."""
    old, new = saved["batch_size"], loaders.batch_size_of(loader)
    if old is None or old == new:
        return saved["offset"], taken
    if loaders.has_default_batches(loader):
        return saved["offset"] + taken * old, 0
    if taken:
        warn(
            f"The checkpoint is {taken} batches of {old} into its epoch, and the batch size is "
            f"now {new}. This loader can only skip {taken} of its own batches, so the rest of this "
            "epoch repeats or misses samples. A DataLoader's default batch sampler would not."
        )
    return 0, taken


class LoaderPosition:
    def __init__(self) -> None:
        #: The loop's own generators, which are wound back with the global ones.
        self.generators: list[Generator] = []
        self._warned = False
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": {}, "_begun": 0}  # A copy goes without the loaders.

    def reset(self) -> None:
        #: Finished bodies of the latest `batches()`.
        self.taken = 0
        #: How many of them were over before a resume.
        self.skipped = 0
        self._begun = 0  # `batches()` calls in this epoch.
        #: Finished epochs when the first of them began; or under `steps()`, finished rounds.
        self.epoch = 0
        #: For each pass, who sets the epoch of its dataset, and who that of its samplers.
        self._dataset_epochs: dict[int, EpochSetter] = defaultdict(EpochSetter)
        self._sampler_epochs: dict[int, EpochSetter] = defaultdict(EpochSetter)
        self._unset_epoch: int | None = None  # It began without the dataset's `set_epoch`.
        self._passes: dict[int, _Pass] = {}
        self._moved: dict[int, MovedAttributes] = defaultdict(MovedAttributes)
        self._random_at_epoch: dict[str, Any] | None = None
        self._saved: dict[int, dict[str, Any]] = {}
        self._target: tuple[int, int] | None = None  # A resume's pass, and its batches to skip.
        self._random_at_resume: dict[str, Any] | None = None

    def enter_epoch(self, epoch: int) -> None:
        """At the top of an epoch's body, whose draws a resume in mid-epoch has to repeat."""
        if self._target is None or epoch != self.epoch:
            self._random_at_epoch, self._begun = capture_random(self.generators), 0
            for each in self._passes.values():
                each.generators_left = state_of(each.generators)
        elif self._random_at_epoch is not None:
            self._random_at_resume = capture_random(self.generators)
            restore_random(self._random_at_epoch, self.generators)

    def resumes_in(self, epoch: int) -> bool:
        return self._target is not None and epoch == self.epoch

    def go_back_into(self, epoch: int) -> bool:
        """Has the next pass go on where an interrupted one stood. False if there was none."""
        if self._target is None and epoch == self.epoch and self._begun:
            self.load_state_dict(self.state_dict())
            self.redistribute(1)  # A loader's own state has counted the interrupted batch.
        return self.resumes_in(epoch)

    def abandon_pass(self) -> None:
        """The next pass starts at its first batch, although the last one was not finished."""
        self._begun, self._target, self._random_at_resume = 0, None, None

    def count(self, batches: int) -> None:
        self.taken += batches

    def length(self, loader: Any, limit: int | None) -> int | None:
        """The batches of the pass that was just opened, if that is known."""
        length, current = loaders.length_of(loader), self._passes[self._begun - 1]
        if length and current.offset:
            length -= current.offset // current.batch_size
        return length if length is None or limit is None else min(length, limit)

    def begin_pass(self, given: Iterable[Any], epoch: int) -> None:
        """At a `batches()` call, when `epoch` epochs are finished. It sets the loader's epoch."""
        if epoch != self.epoch:
            self.epoch, self._begun, self._target = epoch, 0, None
        index, self._begun = self._begun, self._begun + 1
        self.skipped = 0
        loader = loaders.inside_progress_bar(given)
        # A loader's own `set_epoch` passes the epoch on to its dataset.
        if epoch != self._unset_epoch and not hasattr(loader, "set_epoch"):
            self._dataset_epochs[index].set([(getattr(loader, "dataset", None), 0)], epoch)
        self._sampler_epochs[index].set(order_of(loader), epoch)

    def open(self, given: Iterable[Any], send: Send) -> Iterator[Any]:
        """The iterator for the pass that has just begun."""
        loader, index = loaders.inside_progress_bar(given), self._begun - 1
        saved = _with_paths(self._saved.pop(index), loader) if index in self._saved else None
        if saved is not None and getattr(loader, "persistent_workers", False) and not self._warned:
            self._warned = True
            warn(
                "The order of batches is restored, but randomness inside persistent workers "
                "cannot be. For an exact resume with random transforms, set "
                "persistent_workers=False."
            )
        if saved is not None and self._target is not None and index == self._target[0]:
            return self._find_position(given, index, saved, self._target[1], send)
        if saved is not None:
            carried = self._carry_over(loader, saved)
            if saved["same_loader"]:
                self._moved[index].restore(loader, saved.get("moved"), "now")
        self._moved[index].note_start(loader)
        current = _Pass(loader, self._passes.get(index), capture_random(self.generators))
        self._passes[index] = current
        if saved is not None:
            current.same_loader, current.carried = saved["same_loader"], carried
        if self._target is not None:  # This pass was over before the checkpoint.
            if saved is not None and saved["random_at_end"] and self._random_at_resume:
                restore_random(saved["random_at_end"], self.generators)
            return iter(())
        self.taken = 0
        return iter(given)

    def close(self) -> None:
        """After a pass. What the body draws before the next one has to be drawn again too."""
        if (current := self._passes.get(self._begun - 1)) is not None:
            current.random_at_end = capture_random(self.generators)
            current.generators_left = state_of(current.generators)
            loader = current.loader()
            self._moved[self._begun - 1].note_moves(loader)
            note_epochs(getattr(loader, "dataset", None), *(each for each, _ in order_of(loader)))

    def _carry_over(self, loader: Any, saved: Mapping[str, Any]) -> dict[str, bool]:
        """Makes `loader` as it was when saved after a pass. Says which generators went on."""
        stateful = saved["own"] is not None and loaders.keeps_own_state(loader)
        if saved["same_loader"]:
            if stateful:
                loader.load_state_dict(saved["own"])
            if isinstance(loader, DataLoader) and (stateful or saved["warm_now"]):
                loaders.warm_up(loader)
            unused = all(each.loader() is not loader for each in self._passes.values())
            samplers = zip(loaders.stateful_samplers_of(loader), saved["samplers"], strict=False)
            for sampler, state in samplers:
                if unused and not hasattr(sampler, "set_epoch"):  # Or it has moved on already.
                    sampler.load_state_dict(state)
        carried = {}
        for path, generator in loaders.held_generators(loader).items():
            if path in saved["generators"]:
                # After one epoch, a generator that is seeded anew shows only by another state.
                as_built = same_random(state_of(generator), saved["generators_at_start"][path])
                carried[path] = saved["carried"].get(path, stateful or as_built)
                if carried[path]:
                    set_state(generator, saved["generators"][path])
        return carried

    def _find_position(
        self, given: Any, index: int, saved: Mapping[str, Any], taken: int, send: Send
    ) -> Iterator[Any]:
        loader = loaders.inside_progress_bar(given)
        at_resume = self._random_at_resume or capture_random(self.generators)
        self._target = self._random_at_resume = None
        stateful = saved["own"] is not None and loaders.keeps_own_state(loader)
        if saved["warm"] and not stateful:
            loaders.warm_up(loader)
        restore_random(saved["random"], self.generators)
        set_state(loaders.held_generators(loader), saved["generators_at_start"])
        self._moved[index].restore(loader, saved.get("moved"), "at_start")
        samplers = loaders.stateful_samplers_of(loader)
        for sampler, state in zip(samplers, saved["samplers_at_start"], strict=False):
            sampler.load_state_dict(state)
        self._moved[index].note_start(loader)
        self._passes[index] = current = _Pass(loader, None, saved["random"])
        current.same_loader, current.carried = saved["same_loader"], saved["carried"]
        current.offset, taken = _in_new_batches(loader, saved, taken)
        self.taken = self.skipped = taken
        if stateful and taken:
            loader.load_state_dict(saved["own"])
        if current.offset:
            given = loader = loaders.without_first_samples(loader, current.offset)
        batches: Iterator[Any] = iter(given)
        if not taken and not current.offset:
            return batches
        if not taken:  # The order is drawn with the first batch, which has to happen now.
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        elif not stateful:
            _skip(loader, batches, taken, send)
        send("loader_restored", [loader, *samplers])
        restore_random(at_resume, self.generators)
        set_state(current.generators, saved["generators"])
        return batches

    def redistribute(self, ratio: float) -> None:
        """After loading another rank's position, where a rank gets `ratio` times the batches."""
        if self._target is not None:
            self._target = self._target[0], int(self._target[1] * ratio)
        for saved in self._saved.values():
            saved["own"] = None

    def state_dict(self) -> dict[str, Any]:
        index, taken = self._target or (self._begun - 1, self.taken)
        return {
            "epoch": self.epoch,
            "pass": index,
            "taken": taken,
            "random_at_epoch": self._random_at_epoch,
            "set_by_others": {i: each.set_by_others for i, each in self._dataset_epochs.items()},
            "samplers_set_by_others": {i: e.set_by_others for i, e in self._sampler_epochs.items()},
            "unset_epoch": self._unset_epoch,
            "passes": self._saved
            | {
                i: each.state_dict() | {"moved": self._moved[i].state_dict(each.loader())}
                for i, each in self._passes.items()
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self.epoch, self._saved = state["epoch"], state["passes"]
        self._random_at_epoch, self._unset_epoch = state["random_at_epoch"], state["unset_epoch"]
        for index, by_others in state["set_by_others"].items():
            self._dataset_epochs[index].set_by_others = by_others
        # A run that was saved without this entry had its samplers' epochs set for it.
        for index, by_others in state.get(
            "samplers_set_by_others", dict.fromkeys(self._saved, False)
        ).items():
            self._sampler_epochs[index].set_by_others = by_others
        self._target = (state["pass"], state["taken"]) if state["pass"] >= 0 else None
