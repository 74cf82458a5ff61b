"""One trial: its process, and what its end means."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..masking import masked_text
from ..runner.output import OUTPUT_FILE
from ..runs.finding import listing
from ..runs.info import INFO_FILE, mark_run
from .folder import Claim, Outcome, Status, TrialRow
from .scores import Report, Scores

#: What takes the arguments of `olympus-obs`.
PROGRAM = [sys.executable, "-m", "olympus_obs"]

_GUARD = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]
_UNKNOWN_NAME = re.compile(r"--set .+: the script has no such parameter")
_TAIL_BYTES = 2**16
_CRASH_LINES = 50
_MAX_OUTPUT_BYTES = 2**24


class TrialProcess:
    """Until it is started, it stands for the earlier attempt in `folder`, if there was one."""

    def __init__(self, row: TrialRow, claim: Claim, folder: Path) -> None:
        self.row, self.claim, self.folder = row, claim, folder
        self.scores = Scores(folder, row.monitor, row.mode, is_new=False)
        self.process: subprocess.Popen[bytes] | None = None
        #: Why it failed, in one line.
        self.error = ""
        self.lacks_objective = False
        #: Whether `run` refused the name of a parameter, as it will for every trial.
        self.has_unknown_name = False
        #: The end of what it wrote, masked, once it has ended.
        self.output = ""
        self._tail = b""
        self._was_stopped = False

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        row = self.row
        self.scores = Scores(self.folder, row.monitor, row.mode, is_new=True)
        # A file and no pipe, so that the script can still write when the sweep is gone.
        self._written = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        #: It becomes readable when the trial and all its processes have ended.
        self.ended, held = os.pipe()
        self.process = subprocess.Popen(
            [
                *_GUARD,
                str(self.claim.descriptor),
                str(self.folder / INFO_FILE),
                *PROGRAM,
                *arguments,
            ],
            stdin=subprocess.PIPE,
            stdout=self._written,
            stderr=self._written,
            bufsize=0,
            env=environment,
            pass_fds=(self.claim.descriptor, held),
            start_new_session=True,
        )
        os.close(held)

    def stop(self, status: Status) -> None:
        if self.process and (pipe := self.process.stdin) and not pipe.closed:
            self._was_stopped = True
            with suppress(BrokenPipeError), pipe:
                pipe.write(status.encode())

    def read_on(self) -> list[Report]:
        """Brings the row up to date. A log that cannot be read matters only once it is whole."""
        self.row.duration = time.time() - self.row.began
        if os.fstat(self._written.fileno()).st_size > _MAX_OUTPUT_BYTES:
            self._take_output()
        with suppress(ValueError, OSError):
            return self._read_scores()
        return []

    def _read_scores(self) -> list[Report]:
        reports = self.scores.read_on()
        self.row.best, self.row.last = self.scores.best, self.scores.last
        return reports

    def _take_output(self) -> None:
        self._written.seek(max(0, self._written.seek(0, os.SEEK_END) - _TAIL_BYTES))
        self._tail = (self._tail + self._written.read())[-_TAIL_BYTES:]
        self._written.truncate(0)

    def wait(self) -> None:
        if self.process is None or self.process.returncode is not None:
            return
        os.read(self.ended, 1)
        os.close(self.ended)
        with suppress(OSError):  # The guard has done this, unless it was killed itself.
            os.killpg(self.process.pid, signal.SIGKILL)
        with self.process:  # This closes its pipe, and waits for it.
            pass
        self._take_output()
        self._written.close()
        # A line that lost its start may have lost the name that marks a secret.
        whole = self._tail if len(self._tail) < _TAIL_BYTES else self._tail.partition(b"\n")[2]
        lines = whole.decode(errors="replace").replace("\r\n", "\n").split("\n")
        self.output = masked_text("\n".join(line.rpartition("\r")[2] for line in lines))

    def conclude(self) -> list[Report]:
        """Gives the row its status and scores, once no process of the trial is left."""
        row, reports, outcome = self.row, [], self.claim.outcome()
        if outcome is not None:
            row.duration = outcome.seconds
        try:
            reports = self._read_scores()
            row.status = self._status(outcome)
        except (ValueError, OSError) as error:
            row.status, self.error = "failed", str(error)
        # The script knew nothing of a pruner, and may have had no time to write its status.
        run = self.scores.run
        is_whole = row.status == "complete" or self.lacks_objective
        if run and not is_whole and run.info.get("status") != row.status:
            mark_run(self.folder, row.status)
        if self.output and not (self.folder / OUTPUT_FILE).exists():  # It failed before its run.
            self.folder.mkdir(exist_ok=True)
            (self.folder / OUTPUT_FILE).write_text(self.output, encoding="utf-8")
        elif row.status == "failed" and outcome and outcome.code and outcome.code < 0:
            # What compiled code says as it crashes goes past Python's streams, and so past `run`.
            lines = ["[olympus-obs: the end of all that the process wrote]"]
            lines += self.output.splitlines()[-_CRASH_LINES:]
            with suppress(OSError), (self.folder / OUTPUT_FILE).open("a", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines if self.output)
        return reports

    def _status(self, outcome: Outcome | None) -> Status:
        is_cut_off = outcome is None or outcome.stopped == "interrupted"
        if is_cut_off and self.process and not self._was_stopped:
            self.error = "It was ended by a signal from outside the sweep."
            return "failed"
        if outcome is None:  # The guard was killed too, as when a machine goes down.
            if self.scores.run is None or self.scores.run.status != "complete":
                return "interrupted"
        elif outcome.stopped:
            return outcome.stopped
        elif outcome.code:
            self.error = self._cause(outcome.code)
            self.has_unknown_name = outcome.code == 2 and bool(_UNKNOWN_NAME.match(self.error))
            return "failed"
        if self.row.monitor and self.row.last is None:
            self.lacks_objective = True
            self.error = f"It logged no {self.row.monitor}. It has: {listing(self.scores.names)}."
            return "failed"
        return "complete"

    def _cause(self, code: int) -> str:
        if code < 0:
            return f"It was ended by signal {-code} ({signal.strsignal(-code)})."
        lines = self.output.strip().splitlines()
        return (
            lines[-1].strip().removeprefix("olympus-obs: ")
            if lines
            else f"Its exit status was {code}."
        )
