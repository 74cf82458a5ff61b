"""Processes that a script starts with `multiprocessing`.

One that is spawned runs the script's top level again, and has to get `--set` for that. Those of
`torch.multiprocessing.spawn` are ranks, and are observed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .job import Beginning
from .options import LaunchedRank
from .patching import after_import, wrapped
from .script import hide_our_frames

#: The `Launch` of this process.
_launch: Any = None


def _leave_the_job() -> None:
    """A forked child, such as a loader's worker, writes nothing to its parent's record."""
    if _launch is not None:
        _launch.job = None
        _launch.backlog.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_job)


class Spawning:
    def __init__(self, launch: Any) -> None:
        global _launch
        _launch = launch
        self._starts_ranks = False

    def install(self, stack: ExitStack) -> None:
        def patch_python(module: ModuleType) -> None:
            stack.enter_context(wrapped(module, "get_preparation_data", self._preparation))

        def patch_torch(torch: ModuleType) -> None:
            from ..probes.spawning import follow_spawning

            follow_spawning(stack, self._start)

        stack.callback(globals().update, _launch=None)
        stack.enter_context(after_import("multiprocessing.spawn", patch_python))
        stack.enter_context(after_import("torch", patch_torch))

    def _preparation(self, prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        """The child unpickles this before it loads the script."""
        data, options = prepare(name), _launch.options
        if self._starts_ranks or options.changes or options.stored:
            # Its `sys.path` is set only later, and may be what leads to this package.
            finds_us = _Call(
                exec, (f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})",)
            )
            launch = _Call(_prepare_child, (type(_launch), options, _launch.script))
            data["olympus_obs"] = finds_us, launch
        return data

    def _start(
        self,
        start: Callable[..., Any],
        fn: Callable[..., Any],
        args: Any = (),
        nprocs: int = 1,
        *rest: Any,
        **options: Any,
    ) -> Any:
        job, parameters = _launch.job, _launch.parameters
        if job is None or job.has_list:
            return start(fn, args, nprocs, *rest, **options)
        if not parameters.may_parse_later():
            parameters.check()
        known = parameters.named(), parameters.changes.taken
        rank = _Rank(fn, job.folder, *known, job.hand_over())
        self._starts_ranks = True
        try:
            return start(rank, args, nprocs, *rest, **options)
        finally:
            self._starts_ranks = False


class _Call(NamedTuple):
    """Unpickling it makes the call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _prepare_child(launch_type: Any, options: Any, script: Any) -> None:
    def load_script(_: object) -> None:
        launch = launch_type(options, script)
        launch.install()
        launch.run_script("__mp_main__")

    spawn = vars(sys.modules["multiprocessing.spawn"])
    spawn["_fixup_main_from_path"] = load_script
    if Path(script.path).stem != "__main__":  # Python runs no package's `__main__` again.
        spawn["_fixup_main_from_name"] = load_script
    else:
        spawn["_fixup_main_from_name"] = lambda _: launch_type(options, script).install()


class _Rank(NamedTuple):
    """Stands in for the function that each rank runs, with what its record needs of the parent."""

    function: Callable[..., Any]
    folder: Path
    parameters: dict[str, Any]
    taken: set[str]
    beginning: Beginning

    def __call__(self, index: int, *args: Any) -> Any:
        _launch.parameters.inherited = self.parameters
        _launch.parameters.changes.taken |= self.taken
        job, ending = _launch.open_job(self.folder, LaunchedRank(index, are_spawned=True)), None
        job.take_over(self.beginning)
        try:
            with _launch.terminating():
                return self.function(index, *args)
        except BaseException as error:
            hide_our_frames(ending := error)
            raise
        finally:
            _launch.close_job(ending)
