"""The place in an epoch, and how a resumed loader finds it again.

The order of an epoch is drawn when its iterator is made. So a resume puts the generators back
as they were then, makes the iterator, skips, and puts them back as of the checkpoint.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from ..bus.dispatcher import Dispatcher
from ..problems import warn
from . import loaders
from .randomness import Generator, capture_random, restore_random, set_state


class _Pass:
    """One `batches()` call, from just before its iterator is made."""

    def __init__(self, loader: Any, previous: _Pass | None, random: dict[str, Any]) -> None:
        # Held weakly, or its workers would live as long as the list.
        self.loader = weakref.ref(loader) if isinstance(loader, DataLoader) else lambda: loader
        self.generators = loaders.generators_of(loader)
        self.random = random
        self.random_at_end: dict[str, Any] | None = None
        samplers = loaders.stateful_samplers_of(loader)
        self.samplers_at_start = [copy.deepcopy(sampler.state_dict()) for sampler in samplers]
        self.generators_at_start = [generator.get_state() for generator in self.generators]
        self.warm = loaders.is_warm(loader)
        # Whether the loop uses the last epoch's loader and generators again, or makes new ones.
        self.same_loader = previous is None or previous.loader() is loader
        self.same_generators = previous and previous.generators == self.generators

    def state_dict(self) -> dict[str, Any]:
        loader: Any = self.loader()
        return {
            "random": self.random,
            "random_at_end": self.random_at_end,
            "samplers_at_start": self.samplers_at_start,
            "generators_at_start": self.generators_at_start,
            "generators": [generator.get_state() for generator in self.generators],
            "seeds": [generator.initial_seed() for generator in self.generators],
            "warm": self.warm,
            "warm_now": loaders.is_warm(loader),
            "same_loader": self.same_loader,
            "same_generators": self.same_generators,
            "own": loader.state_dict() if loaders.keeps_own_state(loader) else None,
        }


def _set_generators(loader: Any, states: Iterable[Any]) -> None:
    for generator, state in zip(loaders.generators_of(loader), states, strict=False):
        set_state(generator, state)


class Place:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        #: The loop's own generators, which are wound back with the global ones.
        self.generators: list[Generator] = []
        self._warned = False
        self.reset()

    def reset(self) -> None:
        #: Finished bodies of the latest `batches()`.
        self.taken = 0
        self._begun = 0  # `batches()` calls in this epoch.
        self._epoch = 0  # Finished epochs when the first of them began.
        self._passes: dict[int, _Pass] = {}
        self._random_at_epoch: dict[str, Any] | None = None
        self._saved: dict[int, dict[str, Any]] = {}
        self._target: tuple[int, int] | None = None  # A resume's pass, and its batches to skip.
        self._random_at_resume: dict[str, Any] | None = None

    def enter_epoch(self, epoch: int) -> None:
        """At the top of an epoch's body, whose draws a resume in mid-epoch has to repeat."""
        if self._target is None or epoch != self._epoch:
            self._random_at_epoch, self._begun = capture_random(self.generators), 0
        elif self._random_at_epoch is not None:
            self._random_at_resume = capture_random(self.generators)
            restore_random(self._random_at_epoch, self.generators)

    def resumes_in(self, epoch: int) -> bool:
        return self._target is not None and epoch == self._epoch

    def open(self, loader: Iterable[Any], epoch: int) -> Iterator[Any]:
        """The iterator for a `batches()` call, when `epoch` epochs are finished."""
        if epoch != self._epoch:
            self._epoch, self._begun, self._target = epoch, 0, None
        index, self._begun = self._begun, self._begun + 1
        loaders.set_epoch(loader, epoch + 1)
        saved = self._saved.pop(index, None)
        if saved is not None and getattr(loader, "persistent_workers", False) and not self._warned:
            self._warned = True
            warn(
                "The order of batches is restored, but randomness inside persistent workers "
                "cannot be. For an exact resume with random transforms, set "
                "persistent_workers=False."
            )
        if saved is not None and self._target is not None and index == self._target[0]:
            return self._find_place(loader, index, saved, self._target[1])
        if saved is not None:
            self._carry_over(loader, saved)
        self._passes[index] = _Pass(
            loader, self._passes.get(index), capture_random(self.generators)
        )
        if self._target is not None:  # This pass was over before the checkpoint.
            if saved is not None and saved["random_at_end"] and self._random_at_resume:
                restore_random(saved["random_at_end"], self.generators)
            return iter(())
        self.taken = 0
        return iter(loader)

    def close(self) -> None:
        """After a pass. What the body draws before the next one has to be drawn again too."""
        if (current := self._passes.get(self._begun - 1)) is not None:
            current.random_at_end = capture_random(self.generators)

    def _carry_over(self, loader: Any, saved: Mapping[str, Any]) -> None:
        """Makes `loader` what its saved twin was at the end of a pass."""
        stateful = saved["own"] is not None and loaders.keeps_own_state(loader)
        if saved["same_loader"]:
            if stateful:
                loader.load_state_dict(saved["own"])
            if isinstance(loader, DataLoader) and (stateful or saved["warm_now"]):
                loaders.warm_up(loader)
        same = saved["same_generators"]
        if same is None:  # After one epoch, a generator made anew shows only by its seed.
            seeds = [generator.initial_seed() for generator in loaders.generators_of(loader)]
            same = stateful or seeds == saved["seeds"]
        if same:
            _set_generators(loader, saved["generators"])

    def _find_place(
        self, loader: Any, index: int, saved: Mapping[str, Any], taken: int
    ) -> Iterator[Any]:
        at_resume = self._random_at_resume or capture_random(self.generators)
        self._target = self._random_at_resume = None
        stateful = saved["own"] is not None and loaders.keeps_own_state(loader)
        if saved["warm"] and not stateful:
            loaders.warm_up(loader)
        restore_random(saved["random"], self.generators)
        _set_generators(loader, saved["generators_at_start"])
        samplers = loaders.stateful_samplers_of(loader)
        for sampler, state in zip(samplers, saved["samplers_at_start"], strict=False):
            sampler.load_state_dict(state)
        self._passes[index] = current = _Pass(loader, None, saved["random"])
        current.same_loader = saved["same_loader"]
        current.same_generators = saved["same_generators"]
        self.taken = taken
        if stateful and taken:
            loader.load_state_dict(saved["own"])
        batches: Iterator[Any] = iter(loader)
        if not taken:
            return batches
        if not stateful:
            self._skip(loader, batches, taken)
        self._dispatcher.watch.restart(self._dispatcher.watch.clock.batches)
        self._dispatcher.send("place_restored", [loader, *samplers])
        restore_random(at_resume, self.generators)
        _set_generators(loader, saved["generators"])
        return batches

    def _skip(self, loader: Any, batches: Iterator[Any], count: int) -> None:
        unloaded = loaders.unloaded_batches(loader, batches)
        done = 0
        for done, _ in enumerate(itertools.islice(unloaded or batches, count), 1):
            if unloaded is None:
                self._dispatcher.send("side_work", "skipping to the checkpoint", done, count)
        if done < count:
            warn(
                f"The checkpoint is {count} batches into its epoch, but the loader has only "
                f"{done}. The data has changed, so this resume is not exact."
            )

    def redistribute(self, ratio: float) -> None:
        """After loading another rank's place, where a rank now gets `ratio` times the batches."""
        if self._target is not None:
            self._target = self._target[0], int(self._target[1] * ratio)
        for saved in self._saved.values():
            saved["own"] = None

    def state_dict(self) -> dict[str, Any]:
        index, taken = self._target or (self._begun - 1, self.taken)
        return {
            "epoch": self._epoch,
            "pass": index,
            "taken": taken,
            "random_at_epoch": self._random_at_epoch,
            "passes": self._saved | {i: each.state_dict() for i, each in self._passes.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._epoch, self._saved = state["epoch"], state["passes"]
        self._random_at_epoch = state["random_at_epoch"]
        self._target = (state["pass"], state["taken"]) if state["pass"] >= 0 else None
