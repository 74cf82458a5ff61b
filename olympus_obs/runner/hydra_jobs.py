"""The configuration of a script that Hydra starts, and the jobs of a multirun."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ..runs.info import flat_parameters
from .parameters import ScriptParameters
from .patching import after_import, wrapped

_RESOLVER = re.compile(r"\$\{\s*[\w.]+\s*:")
#: What Hydra's grammar reads as one value: a plain word, a list, a dict or a quoted text.
_ONE_VALUE = re.compile(r"""[\w./:+@%*?|$-]+|\[.*\]|\$?\{.*\}|'.*'|".*\"""", re.ASCII)


class HydraJobs:
    """It gives `--set` to Hydra as overrides, and tells of each job.

    Args:
        parameters: They get each job's configuration. A change may name a value or a group.
        begins: Called before a job, with its number in a multirun or else with None, and with
            the arguments that run this job alone.
        ended: Called after a job of a multirun, with what it raised.
    """

    def __init__(
        self,
        parameters: ScriptParameters,
        begins: Callable[[int | None, list[str]], None],
        ended: Callable[[BaseException | None], None],
    ) -> None:
        self._parameters, self._changes = parameters, parameters.changes
        self._begins, self._ended = begins, ended
        self._number: int | None = None
        self._given: list[str] = []

    def install(self, stack: ExitStack) -> None:
        def patch(module: ModuleType) -> None:
            stack.enter_context(wrapped(module.Hydra, "get_mode", self._override))
            stack.enter_context(wrapped(module.Callbacks, "on_job_start", self._start))
            stack.enter_context(wrapped(module.Callbacks, "on_job_end", self._end))

        stack.enter_context(after_import("hydra._internal.hydra", patch))

    def _override(self, get_mode: Callable[..., Any], hydra: Any, **given: Any) -> Any:
        """Hydra asks this once before it runs, with the very list that it then runs with."""
        mode, overrides = get_mode(hydra, **given), given["overrides"]
        self._given = list(overrides)
        if self._changes.texts:
            several = sys.modules["hydra.types"].RunMode.MULTIRUN
            config = hydra.compose_config(given["config_name"], list(overrides), run_mode=several)
            names = flat_parameters(_plain(config)).keys() | config.hydra.runtime.choices.keys()
            for name in (name for name in self._changes.texts if name in names):
                # One that stayed would still be swept over. A `+` in front of it adds the name.
                same = [each for each in overrides if each.lstrip("+").partition("=")[0] == name]
                start = same[-1].partition("=")[0] if same else name
                overrides[:] = [each for each in overrides if each not in same]
                overrides.append(f"{start}={self._changes.take(name, _quoted)}")
                (given.get("parsed_overrides") or []).clear()  # Hydra parses what it lacks.
        return mode

    def _start(self, tell: Callable[..., Any], callbacks: Any, config: Any, **rest: Any) -> None:
        self._parameters.configuration = _plain(config)
        job = sys.modules["omegaconf"].OmegaConf.to_container(config.hydra.job)
        self._number = job["num"] if isinstance(job.get("num"), int) else None
        shared = [word for word in sys.argv[1:] if word not in ("-m", "--multirun", *self._given)]
        self._begins(self._number, shared + _listed(config.hydra.overrides.task))
        tell(callbacks, config=config, **rest)

    def _end(self, tell: Callable[..., Any], callbacks: Any, **given: Any) -> None:
        tell(callbacks, **given)
        if self._number is not None:
            outcome = given["job_return"]._return_value
            self._ended(outcome if isinstance(outcome, BaseException) else None)


def _listed(overrides: Any) -> list[str]:
    return list(sys.modules["omegaconf"].OmegaConf.to_container(overrides))


def _quoted(text: str) -> str:
    return text if _ONE_VALUE.fullmatch(text) else "'" + text.replace("'", "\\'") + "'"


def _plain(config: Any) -> dict[str, Any]:
    """References are followed. A resolver may draw a number or read a secret, so none is called."""
    omegaconf = sys.modules["omegaconf"]
    raw = omegaconf.OmegaConf.to_container(config)
    raw.pop("hydra", None)
    copy = omegaconf.OmegaConf.create(_escaped(raw), flags={"allow_objects": True})

    def resolved(node: Any, key: Any, written: Any) -> Any:
        if isinstance(written, dict):
            return {name: resolved(node[key], name, item) for name, item in written.items()}
        try:
            value = node[key]
            is_nested = omegaconf.OmegaConf.is_config(value)
            return omegaconf.OmegaConf.to_container(value, resolve=True) if is_nested else value
        except omegaconf.errors.OmegaConfBaseException:
            return written

    return {name: resolved(copy, name, item) for name, item in raw.items()}


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    calls = isinstance(value, str) and _RESOLVER.search(value)
    return value.replace("${", "\\${") if calls else value
