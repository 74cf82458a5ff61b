"""`olympus-obs rerun`: running a stored run again, and saying whether its results repeat."""

from __future__ import annotations

import ast
import itertools
import os
import platform
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ..masking import MASK, is_masked, masked_source
from ..runs.columns import is_number
from ..runs.folder import ROWS_FILE, SOURCE_FOLDER, own_file
from ..runs.formatting import format_value, printable
from ..runs.info import amend_info, changes_between, flat_parameters, read_info
from ..runs.origin import installed_packages
from ..runs.rows import iter_rows
from ..writers import replay
from .constants import Constants
from .launch import Launch
from .messages import Refusal, remark
from .options import RunOptions, default_folder, launched_ranks
from .patching import after_import, wrapped

#: Generators besides torch's: how a script uses one, and how it seeds it.
_GENERATORS = {
    "NumPy's generator": (r"\b(np|numpy)\.random\.", r"(np|numpy)\.random\.seed|(_rng|State)\(\w"),
    "Python's random": (r"(?<![\w.])random\.\w+\(", r"(?<![\w.])random\.(seed|Random)\(\w"),
}


class Rerun:
    """Building it checks that the run can be repeated, and moves to its working directory.

    Args:
        directory: The stored run's folder.
        folder: The new run's. None gives one beside the other.
        given: The texts of `--set`.
    """

    def __init__(self, directory: Path, folder: Path | None, given: dict[str, str]) -> None:
        self._old = old = directory.resolve()
        self._info = info = _repeatable(old)
        self._origin, launch = info["origin"], info.get("launch") or {}
        folder = (folder or _folder_beside(old)).resolve()
        if folder.is_relative_to(old):
            raise ValueError(f"A rerun needs a new folder, and {folder} is the stored run's.")
        self._folder, self._given, self._secrets = folder, dict(given), set[str]()
        self._missing: list[str] = []
        os.chdir(self._origin["cwd"])
        changes = dict(launch.get("set") or {})
        for name in filter(lambda name: is_masked(changes[name]), changes):
            self._need(name)
        files = self._files()
        command = list(self._command(files))
        if self._missing:
            asked = " ".join(f"--set {name}=..." for name in dict.fromkeys(self._missing))
            raise ValueError(f"{directory} does not keep its secrets. Give them again: {asked}")
        self._is_same = self._secrets >= given.keys()
        options = RunOptions(
            command, folder, changes | self._given, dict(launch.get("scalars", ()))
        )
        options.config = Path(launch["config"]) if launch.get("config") else None
        options.health = launch.get("health", True)
        options.stored = {module: (was, file) for module, was, file in files if module}
        options.annotations = {"rerun": {"of": str(old)}}
        self._launch = Launch(options)

    # What is run

    def _need(self, name: str) -> str | None:
        """The name under which `--set` has given that secret again."""
        spellings = (name, name.replace("-", "_"), name.replace("_", "-"))
        found = next((each for each in spellings if each in self._given), None)
        if found is None:
            self._missing.append(spellings[1])
        else:
            self._secrets.add(found)
        return found

    def _files(self) -> list[tuple[str | None, str, str]]:
        """For each stored file: its module, where it was, and the file to run."""
        files = []
        for name, entry in self._info["source"]["files"].items():
            copy, was = own_file(self._old, SOURCE_FOLDER) / name, entry["path"]
            if not copy.resolve().is_relative_to(self._old) or not copy.is_file():
                raise ValueError(f"{self._old} has lost its copy of {name}.")
            # A settings file keeps its place if it can, since the script's parameters name that.
            is_needed = entry.get("masked") or not entry["module"]
            stands = is_needed and _is_unedited(Path(was), copy)
            if entry.get("masked"):
                self._need_secrets_of(copy, entry["module"] == "__main__", stands)
            files.append((entry["module"], was, was if stands else str(copy)))
        return files

    def _need_secrets_of(self, copy: Path, is_script: bool, stands: bool) -> None:
        """Those that `--set` cannot reach are read from the original file, if it is unedited."""
        constants = Constants(ast.parse(copy.read_bytes())).named if is_script else {}
        names = [name for name, constant in constants.items() if is_masked(constant.value)]
        if not names and not stands:
            parameters = flat_parameters(self._info.get("parameters"))
            names = [name for name, value in parameters.items() if is_masked(value)]
            if not names and MASK in copy.read_text(errors="replace"):
                raise ValueError(
                    f"A secret is masked in {copy}, and the original is edited or gone. "
                    "Put the secret into that copy to run it."
                )
        for name in names:
            self._need(name)

    def _command(self, files: list[tuple[str | None, str, str]]) -> Iterator[str]:
        places = {was: file for module, was, file in files if not module and was != file}
        parameters = flat_parameters(self._info.get("parameters"))
        words = self._origin["command"]
        yield words[0]
        for index, (before, word) in enumerate(itertools.pairwise(words), 1):
            start, value = re.fullmatch(r"([\w.+-]+=)?(.*)", word, re.DOTALL).groups("")  # type: ignore[union-attr]
            if is_masked(value):
                flag = start[:-1] or (before if before.startswith("-") else "")
                names = [name for name, stored in parameters.items() if stored == value]
                if flag and (len(names) != 1 or names[0] not in self._given):
                    names = [flag.lstrip("-+")]
                if name := self._need(next(iter(names), f"argument{index}")):
                    value = self._given.pop(name)
            elif value:
                path = Path(os.path.abspath(value))
                inside = path.resolve().is_relative_to(self._old) and not value.startswith("-")
                if str(path) in places:
                    value = places[str(path)]
                elif inside:  # As an `--out` does. The stored run is not to be written to.
                    value = str(self._moved(path))
            yield start + value

    def _moved(self, path: Path) -> Path:
        real = path.resolve()
        return (
            self._folder / real.relative_to(self._old) if real.is_relative_to(self._old) else path
        )

    def run(self) -> int:
        self._packages = self._changed_packages()
        if self._packages:
            remark(f"packages that differ: {', '.join(self._packages)}.")

        def redirect(module: ModuleType) -> None:
            """A Logger or Checkpointer of the script's own would take the stored run's place."""

            def local_folder(original: Callable[..., Path], *args: Any) -> Path:
                return self._moved(original(*args))

            stack.enter_context(wrapped(module, "local_folder", local_folder))

        sys.excepthook = traceback.print_exception  # Python's own would read the present files.
        with ExitStack() as stack:
            stack.enter_context(after_import("olympus_obs.observers.folder", redirect))
            try:
                self._launch.run()
            except (Exception, SystemExit) as error:
                if self._is_same and not isinstance(error, Refusal):
                    self._judge()
                raise
        return self._judge() if self._is_same else 0

    def _changed_packages(self) -> list[str]:
        old, now = self._origin.get("packages") or {}, installed_packages()
        changes = ((name, was, now.get(name, "not installed")) for name, was in old.items())
        return [printable(f"{name} {a} -> {b}") for name, a, b in changes if a != b]

    # The verdict

    def _judge(self) -> int:
        folder = self._folder
        if not (new := read_info(folder)):
            remark("the rerun logged nothing, so it differs.")
            return 1
        stored, rows = (iter_rows(own_file(each, ROWS_FILE)) for each in (self._old, folder))
        on_cpu = self._origin.get("devices") == ["cpu"]
        tolerance = replay.TOLERANCE if on_cpu else replay.TOLERANCE_ON_ACCELERATOR
        modes = self._info.get("modes") or {}
        verdict, step, found = replay.compare_logs(stored, rows, modes, tolerance)
        steps = [info.get("global_step") or 0 for info in (self._info, new)]
        what = ""
        if found is not None and verdict == replay.DIFFERS:
            what = _change_of(*found)
        elif steps[1] < steps[0] or (steps[1] > steps[0] and self._info["status"] == "complete"):
            verdict, step = replay.DIFFERS, min(steps) + 1
            what = f"it took {steps[0]} steps and takes {steps[1]}"
        elif found is not None:
            ends = (_last(found.name, each) for each in (self._old, folder))
            what = f"the last {_change_of(found.name, *ends)}"
            # Under a warm-up, another setting begins with as small a difference as rounding does.
            if any(all(map(is_number, pair)) for pair in self._other_settings(new).values()):
                verdict = replay.DIFFERS
        result: dict[str, Any] = {"of": str(self._old), "verdict": verdict}
        if verdict == replay.DIFFERS:
            result |= {"global_step": step, "cause": self._cause(new)}
            remark(f"differs from step {step} on: {what}. {result['cause']}")
        else:
            remark(_VERDICTS[verdict].format(step=step, what=what))
        amend_info(folder, new.get("id"), {"rerun": result})
        return int(verdict == replay.DIFFERS)

    def _other_settings(self, new: dict[str, Any]) -> dict[str, list[Any]]:
        changes = changes_between(self._info["parameters"], new["parameters"])
        if self._info.get("optimizers"):  # Older runs have none.
            changes |= changes_between(self._info["optimizers"], new.get("optimizers") or {})
        return changes

    def _cause(self, new: dict[str, Any]) -> str:
        causes = list(self._causes(new))
        unknown = "other data, or operations that are not deterministic"
        return f"Likely cause: {'; '.join(causes) or unknown}."

    def _causes(self, new: dict[str, Any]) -> Iterator[str]:
        old, origin = self._info, new.get("origin") or {}
        seeds = [(info.get("launch") or {}).get("torch_seed") for info in (old, new)]
        text = "\n".join(
            Path(file).read_text(errors="replace")
            for _, file in self._launch.options.stored.values()
        )
        is_unknown = None in seeds and "torch" in text and "seed" not in text.lower()
        if is_unknown or (None not in seeds and seeds[0] != seeds[1]):
            yield "no fixed seed, so call torch.manual_seed()"
        for name, (uses, seeding) in _GENERATORS.items():
            if re.search(uses, text) and not re.search(f"{seeding}|set_seed|seed_everything", text):
                yield f"no seed for {name}"
        for name, (was, now) in self._other_settings(new).items():
            if name != "command" and self._folder.name not in str(now):
                yield f"{name} was {was} and is {now}"
        yield from (
            f"another {change}" for change in self._packages if re.match("torch|numpy", change)
        )
        if self._origin.get("python") != platform.python_version():
            yield f"another Python than {self._origin.get('python')}"
        for key, what in (("devices", "other devices"), ("host", "another machine")):
            if self._origin.get(key) != origin.get(key):
                yield what


_VERDICTS = {
    replay.EQUAL: "equal: every logged number repeats.",
    replay.CLOSE: "close: at step {step} the logs part by as little as rounding does, and {what}.",
    replay.UNCHECKED: "unchecked: no number is in both logs.",
}


def _change_of(name: str, was: Any, now: Any) -> str:
    return f"{name} was {format_value(name, was)} and is {format_value(name, now)}"


def _last(name: str, folder: Path) -> Any:
    rows = (row for row in iter_rows(own_file(folder, ROWS_FILE)) if name in row)
    return deque(rows, maxlen=1)[0][name]


def _folder_beside(old: Path) -> Path:
    """Among the trials of a sweep or the jobs of a multirun, it would be compared as one more."""
    if re.fullmatch(r"(trial|job)-\d+", old.name):
        return default_folder(f"{old.parent.name}-{old.name}-rerun", old.parent.parent)
    return default_folder(f"{old.name}-rerun", old.parent)


def _repeatable(directory: Path) -> dict[str, Any]:
    """The run's `run.json`, if it has all that a rerun needs."""
    if not (info := read_info(directory)):
        raise ValueError(f"{directory} is no run's folder: it has no run.json.")
    try:
        origin, files = info["origin"], info["source"]["files"].values()
        is_whole = all(
            isinstance(word, str)
            for word in [origin["cwd"], origin["command"][0], *origin["command"]]
        )
        has_script = any(file["module"] == "__main__" for file in files if file["path"])
        ranks = (info.get("launch") or {}).get("ranks", 1)
    except (KeyError, TypeError, AttributeError, IndexError):
        is_whole = False
    if not is_whole:
        raise ValueError(
            f"{directory} has no record of its origin and source, so it cannot run again."
        )
    if not has_script and origin["command"][0] != "-m":
        raise ValueError(
            f"{directory} has no copy of a script. Was it a notebook's, or from standard input?"
        )
    if info.get("uid") is not None and "launch" not in info:
        raise ValueError(f"{directory} is one trial of a search, whose script would run them all.")
    if ranks != launched_ranks().launched:
        raise ValueError(
            f"{directory} was run by {ranks} processes. Start as many, as with torchrun "
            f"--nproc-per-node {ranks} -m olympus_obs rerun."
        )
    return info


def _is_unedited(original: Path, copy: Path) -> bool:
    with suppress(OSError):
        texts = [path.read_text("utf-8", "replace") for path in (original, copy)]
        return masked_source(texts[0], original.suffix) == texts[1]
    return False
