"""Telling what differs between a script and the one that saved the checkpoint it resumes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..observers.host import Host
from ..problems import warn
from ..runs.formatting import printable
from ..runs.info import changes_between
from .objects import Objects
from .settings import (
    built_with,
    decisions_of,
    differing,
    group_settings,
    is_scheduled,
    script_settings,
)

_SCRIPT = "the new one is in force"
_CHECKPOINT = "the old one stays in force, from the checkpoint"
_LOOP = "the checkpoint's value is restored, and stays in force only until the loop sets another"
_CLASS = "the new one is in force, but gets the state and settings of the old, which may not fit"
_ORDER = "the new order is in force, so the saved state now goes to other parameters"
_PARAMETER = "the new one is in force, except in objects that the checkpoint restores"
_ANEW = "the new one is in force, and best scores and patience start anew"

# A notebook may hand the same objects to a new list, after a loop has moved their settings.
_AS_BUILT: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Change(NamedTuple):
    old: Any
    new: Any
    in_force: str


def _noting(in_force: str, pairs: Mapping[str, list[Any]], prefix: str = "") -> dict[str, Change]:
    return {prefix + name: Change(old, new, in_force) for name, (old, new) in pairs.items()}


def _training(flags: Mapping[str, bool], changed: Mapping[str, Any]) -> str:
    only = [key for key in changed if flags[key]]
    names = ", ".join(only[:3]) + ", ..." * (len(only) > 3)
    return f"{sum(flags.values())} of {len(flags)}" + f", with {names}" * bool(only)


def _cut_otherwise(pairs: Mapping[str, Any], loader: Mapping[str, Any]) -> bool:
    """A batch sampler of the user's may cut the same samples into more or fewer batches."""
    return pairs.keys() == {"length"} and not loader["batch_size"] and bool(loader["samples"])


def _first_out_of_order(name: str, old: list[Any], new: list[Any]) -> dict[str, Change]:
    for index, (was, now) in enumerate(zip(old, new, strict=False)):
        if was and now and was != now:
            return {f"{name}.params.{index}": Change(was, now, _ORDER)}
    return {}


class ScriptChanges:
    """Loaders are first seen when a pass opens, so the one warning may wait until then."""

    def __init__(self, objects: Objects, on_change: str) -> None:
        self._objects, self._on_change = objects, on_change
        self._built: dict[str, dict[str, Any]] = {}
        self._script: dict[str, Any] = {}
        #: The sizes of the loader, if the wrapper that is about to start the run has one.
        self.first_loader: Mapping[str, Any] = {}
        self._forget_the_run()

    def _forget_the_run(self) -> None:
        self._source: Path | None = None
        self._found: dict[str, Change] = {}
        self._said: set[str] = set()
        self._anew: list[str] = []
        #: For each pass of an epoch: its loader, the epoch, and whether the loop has varied it.
        self.loaders: dict[int, dict[str, Any]] = {}
        self._unchecked: set[int] = set()
        self._pass, self._same_ranks = (-1, 0), True

    def note_start(self, observers: Host) -> None:
        self._forget_the_run()
        self._built = built_with(self._objects)
        self._script = script_settings(self._objects, observers) | {"loader": self.first_loader}
        self.first_loader = {}

    def remember_objects(self) -> None:
        for name, settings in self._built.items():
            with suppress(TypeError):  # Not every object can be a weak key.
                _AS_BUILT[self._objects.by_name[name]] = settings

    def state_dict(self) -> dict[str, Any]:
        return {**self._script, "objects": self._built}

    def compare(self, path: Path, contents: Mapping[str, Any], observers: Host) -> None:
        """Before anything is touched. With "raise", it raises for what is known by now."""
        if "settings" not in contents:
            return
        ranks, self._source = observers.ranks, path
        self._same_ranks = len(contents["ranks"]) == ranks.size
        self._found, self._anew = ranks.on_first(
            "comparing settings", lambda: self._compare(contents)
        )
        if not self._same_ranks:  # It is for the record. The list has a warning of its own.
            self._found["ranks"] = Change(len(contents["ranks"]), ranks.size, _SCRIPT)
            self._said.add("ranks")
        self.loaders = dict(contents["ranks"][ranks.rank if self._same_ranks else 0]["loaders"])
        self._unchecked = set(self.loaders)
        if self._on_change == "raise":
            self.say(observers)

    def _compare(self, contents: Mapping[str, Any]) -> tuple[dict[str, Change], list[str]]:
        """The changes, and the names of the decisions whose scores start anew."""
        saved, script = contents["settings"], self._script
        found = _noting(_PARAMETER, changes_between(saved["parameters"], script["parameters"]))
        for name, old in saved["objects"].items():
            if name in self._built:
                found |= self._compare_object(name, old, contents["objects"][name])
        found |= _noting(_CLASS, differing(saved["classes"], script["classes"]))
        found |= _noting(_SCRIPT, differing(saved["functions"], script["functions"]))
        for name, old in saved["order"].items():
            found |= _first_out_of_order(name, old, script["order"].get(name, []))
        if self._on_change == "raise":  # A warning can wait for the loader's first pass.
            pairs = self._loader_changes(saved["loader"], script["loader"])
            if not _cut_otherwise(pairs, script["loader"]):
                found |= _noting(_SCRIPT, pairs, "loader.")
        of_decisions, anew = self._compare_decisions(saved)
        return found | of_decisions, anew

    def _loader_changes(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        """On another number of ranks, each has another share of the data."""
        pairs = differing(old, new).items()
        return {key: pair for key, pair in pairs if self._same_ranks or key == "batch_size"}

    def _compare_decisions(self, saved: Mapping[str, Any]) -> tuple[dict[str, Change], list[str]]:
        script = self._script
        found: dict[str, Change] = {}
        anew, decisions = [], script["decisions"]
        sets = {
            label: differing(old, script["validations"].get(label, {}))
            for label, old in saved["validations"].items()
        }
        for label, pairs in sets.items():
            if not self._same_ranks:
                pairs.pop("batches", None)
            found |= _noting(_SCRIPT, pairs, f"{label}.")
        for name, old in saved["decisions"].items():
            if (new := decisions.get(name)) is not None:
                known = ["monitor", "mode"] if old["mode"] and new["mode"] else ["monitor"]
                own = differing({key: old[key] for key in known}, new)
                data = sets.get(new["validation"], {})
                found |= _noting(_ANEW, own, f"{name}.")
                found |= _noting(_ANEW, data, f"{new['validation']}.")
                anew += [name] if own or data else []
        return found, anew

    def _compare_object(self, name: str, old: dict[str, Any], state: Any) -> dict[str, Change]:
        objects, new = self._objects, self._built[name]
        unscheduled = name in objects.optimizers and not is_scheduled(objects, name)
        at_save = group_settings(name, state["param_groups"]) if unscheduled else {}
        set_by_loop = differing(old, at_save)
        with suppress(TypeError):
            if _AS_BUILT.get(objects.by_name[name]) == old:  # What no loop moves was set by hand.
                new = old | {key: new[key] for key in (at_save.keys() & new) - set_by_loop.keys()}
        pairs = differing(old, new)
        if name in objects.modules:
            self._built[name] = new
            change = Change(_training(old, pairs), _training(new, pairs), _SCRIPT)
            return {f"{name}.trainable": change} if pairs else {}
        self._built[name] = new | old
        return {
            key: Change(was, now, _LOOP if key in set_by_loop else _CHECKPOINT)
            for key, (was, now) in pairs.items()
        }

    def take_effect(self, observers: Host) -> None:
        """Once the checkpoint is loaded."""
        decisions = decisions_of(observers)
        for name in self._anew:
            decisions[name].forget_scores()
        if self._source is not None:
            self._post(observers)
        if not self._unchecked:
            self.say(observers)

    def note_loader(self, loader: Mapping[str, Any], observers: Host) -> None:
        clock = observers.clock
        index = self._pass[1] + 1 if clock.has_epochs and self._pass[0] == clock.epoch else 0
        self._pass, before = (clock.epoch, index), self.loaders.get(index)
        pairs = differing(before["loader"], loader) if before else {}
        varies = bool(before and before["varies"])
        if before and index in self._unchecked:
            self._unchecked.remove(index)
            pairs = self._loader_changes(before["loader"], loader)
            varies = varies or _cut_otherwise(pairs, loader)
            # A loop that has changed its loader between epochs may be doing so again.
            if pairs and (not varies or (clock.has_epochs and before["epoch"] == clock.epoch)):
                self._found |= _noting(_SCRIPT, pairs, f"loader{index + 1 if index else ''}.")
                self.say(observers)  # A change that is refused is not recorded.
                self._post(observers)
        else:
            varies = varies or bool(pairs)
        self.loaders[index] = {"loader": dict(loader), "epoch": clock.epoch, "varies": varies}
        self.say(observers)

    def _post(self, observers: Host) -> None:
        observers.annotate(changed={name: [c.old, c.new] for name, c in self._found.items()})

    def say(self, observers: Host) -> None:
        """All that has been found and not said yet."""
        news = {name: change for name, change in self._found.items() if name not in self._said}
        self._said |= set(news)
        if not news or self._on_change == "ignore":
            return
        raises = self._on_change == "raise"
        lines = [
            printable(f"  {name}: was {c.old!r:.200}, is {c.new!r:.200}")
            + ("" if raises else f"; {c.in_force}")
            for name, c in news.items()
        ]
        text = "\n".join([f"This script differs from the one that saved {self._source}:", *lines])
        advice = "To start afresh with the new settings, use another folder or resume=False."
        if raises:
            raise ValueError(f"{text}\n{advice} To go on, pass on_change='warn'.")
        if observers.ranks.rank == 0:
            warn(f"{text}\n{advice}")
