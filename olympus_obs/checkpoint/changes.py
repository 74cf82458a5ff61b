"""Telling what differs between a script and the one that saved the checkpoint it resumes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..decisions.stopping import EarlyStopping
from ..observers.host import Host
from ..problems import warn
from ..runs.formatting import printable
from ..runs.info import DamagedInfo, changes_between, read_info
from .edits import Edits
from .experiment import (
    command_options,
    describe_source,
    edited_files,
    is_incidental,
    is_named,
    unexplained,
)
from .objects import Objects
from .settings import (
    Pairs,
    built_with,
    decisions_of,
    differing,
    flat_settings,
    progress_of,
    schedulers_of,
    script_settings,
)

_SCRIPT = "the new one is in force"
_CLASS = "the new one is in force, but gets the state and settings of the old, which may not fit"
_ORDER = "the new order is in force, so the saved state now goes to other parameters"
_PARAMETER = "the new one is in force, except in objects that the checkpoint restores"
_ANEW = "the new one is in force, and best scores and patience start anew"
_PHASE = "this run still descends from the old weights"
_SEED = "the results are still those of the old seed"
_SOURCE = "the results are still those of the old one"

# A notebook may hand the same objects to a new list, after a loop has moved their settings.
_AS_BUILT: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Change(NamedTuple):
    old: Any
    new: Any
    in_force: str


class _Differences(NamedTuple):
    found: dict[str, Change]
    #: The names among those that make the script another experiment.
    refused: list[str]
    #: The names that are only for the record.
    expected: list[str]
    #: The edited settings, by optimizer and scheduler.
    edits: dict[str, Pairs]
    #: The decisions whose scores start anew.
    anew: list[str]


def _noting(in_force: str, pairs: Pairs, prefix: str = "") -> dict[str, Change]:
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

    def __init__(
        self, objects: Objects, on_change: str | None, may_change: Collection[str]
    ) -> None:
        self._objects, self._on_change, self._may_change = objects, on_change, may_change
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
        self._script |= {"source": describe_source(), "options": command_options()}
        self.first_loader = {}

    def note_earlier_updates(self, updates: int | None) -> None:
        """Those of an earlier phase, from whose weights this run starts."""
        self._script["earlier"] = {} if updates is None else {"earlier_phase.updates": updates}

    def remember_objects(self) -> None:
        for name, settings in self._built.items():
            with suppress(TypeError):  # Not every object can be a weak key.
                _AS_BUILT[self._objects.by_name[name]] = settings

    def state_dict(self, observers: Host) -> dict[str, Any]:
        (done, length), decisions = progress_of(observers), decisions_of(observers).items()
        progress = {
            "length": length,
            "done": done,
            "misses": {n: d.state.misses for n, d in decisions if isinstance(d, EarlyStopping)},
        }
        return {**self._script, "objects": self._built, "progress": progress}

    def compare(
        self, path: Path, contents: Mapping[str, Any], observers: Host, chosen: bool
    ) -> Edits | None:
        """Before anything is touched. A script may differ from a file that it has `chosen`."""
        ranks, self._source = observers.ranks, path
        if "settings" not in contents:
            return None
        self._same_ranks = len(contents["ranks"]) == ranks.size
        result = ranks.on_first("comparing settings", lambda: self._compare(contents, observers))
        self._found, self._anew, self._said = result.found, result.anew, set(result.found)
        if result.refused and self._on_change is None and not chosen:
            raise ValueError(
                f"{self._listing(result.refused, in_force=False)}\nThat makes it another "
                "experiment, so nothing was changed. Use another folder, or pass resume=False to "
                "start afresh and keep the old files in previous/. To go on with this run, pass "
                f"may_change={result.refused} or on_change='warn' to the Checkpointer."
            )
        self._script["seed"] = contents["settings"].get("seed", {})  # Its draws go on.
        states = self._objects.saved_states(contents, ranks.rank)
        edits = Edits(self._objects, result.edits, states)
        self._said = set(result.expected)  # No warning follows an error above.
        if not self._same_ranks:  # It is for the record. The list has a warning of its own.
            self._found["ranks"] = Change(len(contents["ranks"]), ranks.size, _SCRIPT)
            self._said.add("ranks")
        self.loaders = dict(contents["ranks"][ranks.rank if self._same_ranks else 0]["loaders"])
        self._unchecked = set(self.loaders)
        if self._on_change == "raise":
            self.say(observers)
        return edits

    def _compare(self, contents: Mapping[str, Any], observers: Host) -> _Differences:
        saved, script = contents["settings"], self._script
        parameters = changes_between(saved["parameters"], script["parameters"])
        ended, extended, length = self._progress(saved, observers)
        if ended and not (extended or script["parameters"]):  # Nothing else tells of a new seed.
            parameters |= differing(saved.get("options", {}), script["options"])
        found, edits = self._compare_objects(contents)
        misfits = _noting(_CLASS, differing(saved["classes"], script["classes"]))
        misfits |= _noting(_PHASE, differing(saved.get("earlier", {}), script["earlier"]))
        for name, old in saved["order"].items():
            misfits |= _first_out_of_order(name, old, script["order"].get(name, []))
        if self._on_change == "raise":  # A warning can wait for the loader's first pass.
            pairs = self._loader_changes(saved["loader"], script["loader"])
            if not _cut_otherwise(pairs, script["loader"]):
                found |= _noting(_SCRIPT, pairs, "loader.")
        settings = {label: pair for pairs in edits.values() for label, pair in pairs.items()}
        was, now = length.get("length", (None, None))
        same_length = was is not None and was == now
        incidental = {
            name: [old, new]
            for name, (old, new) in parameters.items()
            if is_incidental(name, old, new, same_length)
        }
        others = {name: pair for name, pair in parameters.items() if name not in incidental}
        # A change that a parameter such as `epochs` accounts for explains no second one.
        taken = list(incidental.values())
        allowed = {**settings, **length}
        refused = unexplained(others, {n: p for n, p in allowed.items() if p not in taken})
        refused += misfits
        if ended and not extended:  # Nothing would be trained with the new settings.
            refused += settings
        is_used = any(each in _AS_BUILT for each in self._objects.modules.values())
        layers = {} if is_used else differing(saved.get("layers", {}), script["layers"])
        found |= _noting(_SCRIPT, layers)
        if ended and not (extended or is_used or others):  # Some scripts draw their seed.
            seeds = differing(saved.get("seed", {}), script["seed"])
            found, layers = found | _noting(_SEED, seeds), layers | seeds
        if ended and "source" in saved:
            if was is not None and now is not None and now < was:  # A later loop may go further.
                allowed["later length"] = [was, math.inf]
            files = edited_files(saved["source"], allowed | incidental)
            found |= {name: Change(None, None, _SOURCE) for name in files}
            refused += files
        of_decisions, anew = self._compare_decisions(saved)
        found = _noting(_PARAMETER, parameters) | found | misfits | of_decisions
        expected = [name for name in found if is_named(name, self._may_change)]
        expected += incidental if self._on_change is None else ()
        refused = [name for name in refused if name not in expected]
        if any(is_named(name, self._may_change) for name in found):  # That may be their cause.
            expected += layers
        elif ended and not refused:
            refused += layers
        return _Differences(found, refused, expected, edits, anew)

    def _progress(self, saved: Mapping[str, Any], observers: Host) -> tuple[bool, bool, Pairs]:
        """Whether the saved run was over, whether this script goes further, and by which change."""
        assert self._source is not None
        progress, length = saved.get("progress"), progress_of(observers)[1]
        if progress is None:
            return False, False, {}
        changes = {"length": [progress["length"], length]}
        for name, decision in decisions_of(observers).items():
            misses = progress["misses"].get(name, 0)
            if isinstance(decision, EarlyStopping) and misses >= decision.patience:
                return True, False, changes
        if progress["length"] is None or length is None:  # The loop has no wrappers.
            with suppress(DamagedInfo):
                if read_info(self._source.parents[1]).get("status") == "complete":
                    # Whether its range is longer now shows only when it runs.
                    return True, True, {"length": [progress["done"], math.inf]}
            return False, False, {}
        return progress["done"] >= progress["length"], length > progress["length"], changes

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

    def _compare_objects(
        self, contents: Mapping[str, Any]
    ) -> tuple[dict[str, Change], dict[str, Pairs]]:
        """The changes, and those of them that are edits of optimizers and schedulers."""
        objects, saved = self._objects, contents["settings"]
        # Older checkpoints do not know of a rate that was set by hand under a scheduler.
        built = self._built if "progress" in saved else built_with(objects, by_hand=False)
        functions = differing(saved["functions"], self._script["functions"])
        found: dict[str, Change] = {}
        edits: dict[str, Pairs] = {}
        for name in filter(built.__contains__, saved["objects"]):
            old, new = saved["objects"][name], built[name]
            with suppress(TypeError):
                if _AS_BUILT.get(objects.by_name[name]) == old:
                    new = self._built[name] = old | self._set_by_hand(name, contents)
            pairs = differing(old, new)
            if name in objects.modules:
                change = Change(_training(old, pairs), _training(new, pairs), _SCRIPT)
                found |= {f"{name}.trainable": change} if pairs else {}
                continue
            pairs |= {n: pair for n, pair in functions.items() if n.startswith(f"{name}.lr_lambda")}
            found |= _noting(_SCRIPT, pairs)
            # The state of another class has other entries, so it is loaded as it is.
            if saved["classes"].get(f"{name}.type") == self._script["classes"].get(f"{name}.type"):
                edits[name] = pairs
        return found, edits

    def _set_by_hand(self, name: str, contents: Mapping[str, Any]) -> dict[str, Any]:
        """Of an optimizer that has been trained with, the settings that no loop has moved."""
        optimizer, old = self._objects.optimizers.get(name), contents["settings"]["objects"][name]
        if optimizer is None or schedulers_of(self._objects, optimizer):
            return {}
        at_save = flat_settings(name, contents["objects"][name]["param_groups"])
        unmoved = at_save.keys() - differing(old, at_save).keys()
        return {key: value for key, value in self._built[name].items() if key in unmoved}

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
        changes = {name: c for name, c in self._found.items() if c.in_force != _SOURCE}
        observers.annotate(changed={name: [c.old, c.new] for name, c in changes.items()})

    def _listing(self, names: Collection[str], in_force: bool) -> str:
        lines = [f"This script differs from the one that saved {self._source}:"]
        for name in names:
            old, new, note = self._found[name]
            line = f"was {old!r:.200}, is {new!r:.200}"
            line = "edited after the run had finished" if note == _SOURCE else line
            lines.append(printable(f"  {name}: {line}") + f"; {note}" * in_force)
        return "\n".join(lines)

    def say(self, observers: Host) -> None:
        """All that has been found and not said yet."""
        news = [name for name in self._found if name not in self._said]
        self._said.update(news)
        if not news or self._on_change == "ignore":
            return
        raises = self._on_change == "raise"
        text = self._listing(news, in_force=not raises)
        text += "\nTo start afresh with the new settings, use another folder or resume=False."
        if raises:
            raise ValueError(f"{text} To go on, pass on_change='warn'.")
        if observers.ranks.rank == 0:
            warn(text)
