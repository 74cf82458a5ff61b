"""A script's parameters from all their sources, with the changes that `--set` asks for."""

from __future__ import annotations

import re
import shlex
from typing import Any

from ..masking import masked
from ..runs.info import flat_parameters, jsonable
from .arguments import ParsedArguments
from .changes import Changes
from .script import Script


class ScriptParameters:
    def __init__(self, script: Script, changes: Changes) -> None:
        self._script, self.changes = script, changes
        self.arguments = ParsedArguments(changes)
        #: The configuration that Hydra gave the present job.
        self.configuration: dict[str, Any] = {}
        #: Those of the process that spawned this one.
        self.inherited: dict[str, Any] = {}

    def named(self) -> dict[str, Any]:
        """As they are now, nested and without secrets."""
        found = self._script.constants() | self.inherited | self.arguments.values
        return dict(masked(jsonable(found | self.configuration)))

    def recorded(self) -> dict[str, Any]:
        """Arguments that the script reads in some other way are kept as its command."""
        command = self._script.command
        if self.is_parsed() or len(command) == 1 + (command[0] == "-m"):
            return self.named()
        return {"command": shlex.join(masked(command))} | self.named()

    def is_parsed(self) -> bool:
        return bool(self.arguments.values or self.configuration or self.inherited)

    def may_parse_later(self) -> bool:
        """Then a `--set` that has named nothing so far may still be right."""
        return not self.is_parsed() and bool(re.search(b"parse|hydra|_args", self._script.source))

    def check_for_training(self) -> None:
        self.check()
        self._script.refuse_lost_changes()

    def check(self) -> None:
        """Refuses a `--set` that names nothing."""
        if not self.changes.taken >= self.changes.texts.keys():
            found = self.named()
            self.changes.refuse_the_rest(flat_parameters(found) if found else ())
