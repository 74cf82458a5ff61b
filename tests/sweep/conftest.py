import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from olympus_obs.cli.main import main
from olympus_obs.runs.trials import read_trials
from olympus_obs.sweep import trial
from tests.support import ENVIRONMENT

QUICK = [sys.executable, "-I", "-S", str(Path(__file__).with_name("quick_run.py"))]
QUICK_SWEEP = f"""
import sys
from olympus_obs.cli.main import main
from olympus_obs.sweep import trial
trial.PROGRAM = {QUICK!r}
status = main()
assert "torch" not in sys.modules
sys.exit(status)
"""


class Bench:
    """A working directory with `train.py`, and a sweep's folder `s`."""

    def __init__(self, capsys):
        self._capsys, self.processes = capsys, []

    def script(self, text):
        """`quick_run.py` takes any name, so the script's text must not tell which ones exist."""
        Path("train.py").write_text(text + "\n# exec\n" * (trial.PROGRAM == QUICK))

    def sweep(self, options, status=0, arguments=()):
        return self.command(
            "sweep", "--dir", "s", *shlex.split(options), "train.py", *arguments, status=status
        )

    def command(self, *words, status=0):
        try:
            found = main(words)
        except SystemExit as stop:
            found = stop.code
        outcome = self._capsys.readouterr()
        assert found == status, outcome
        return outcome

    def refusal(self, options, arguments=()):
        outcome = self.sweep(options, 2, arguments)
        assert outcome.out == ""
        (line,) = outcome.err.splitlines()
        return line

    def start(self, options, **streams):
        words = ["sweep", "--dir", "s", *shlex.split(options), "train.py"]
        streams = streams or {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [sys.executable, "-c", QUICK_SWEEP, *words]
        self.processes.append(subprocess.Popen(command, text=True, **streams))
        return self.processes[-1]

    def rows(self, field=None):
        rows = sorted(read_trials(Path("s")), key=lambda row: row["uid"])
        return [row[field] for row in rows] if field else rows

    def starts(self):
        lines = Path("starts").read_text().splitlines() if Path("starts").exists() else []
        return [tuple(json.loads(line)) for line in lines]

    def info(self, number):
        return json.loads(Path(f"s/trial-{number}/run.json").read_text())

    def others_here(self):
        """The other live processes in the working directory."""
        found = psutil.process_iter(["cwd"])
        return [p for p in found if p.info["cwd"] == str(Path.cwd()) and p != psutil.Process()]

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.03)


@pytest.fixture
def real(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    bench = Bench(capsys)
    yield bench
    for process in bench.processes:
        with process:
            process.kill()


@pytest.fixture
def bench(real, monkeypatch):
    monkeypatch.setattr(trial, "PROGRAM", QUICK)
    return real
