"""What only a process of its own can show, and the help."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import olympus_obs
from olympus_obs.cli.main import build_parser
from tests.views.sample_runs import describe

COMMAND = [sys.executable, "-m", "olympus_obs"]
ROOT = Path(olympus_obs.__file__).parents[1]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and signals")


def run(*arguments, stdout=subprocess.PIPE, **variables):
    return subprocess.run(
        [*COMMAND, *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        stdout=stdout,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def test_show_imports_neither_torch_nor_what_draws(runs):
    describe(runs / "a", status="running")
    done = run("show", runs / "a", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "tabulate" in imported
    assert not imported & {"torch", "numpy", "matplotlib", "plotext", "jinja2"}


@posix
@pytest.mark.parametrize("command", ["show", "watch"])
def test_a_closed_pipe_is_quiet(runs, command):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(command, runs / "a", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line(runs):
    with open("/dev/full", "w") as full:
        done = run("show", runs / "a", stdout=full)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "No space left" in done.stderr


def test_output_is_utf_8_whatever_the_locale(runs):
    describe(runs / "a", name="λ → 零")
    assert "λ → 零" in run("show", runs / "a", PYTHONIOENCODING="ascii").stdout


@posix
def test_ctrl_c_leaves_watch_with_no_traceback(runs):
    describe(runs / "a", status="stopped")
    with subprocess.Popen(
        [*COMMAND, "watch", runs / "a", "--wait", "60"],
        cwd=ROOT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        # A test run started in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert b"stopped" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)


@pytest.mark.parametrize("command", ["", "show", "compare", "diff", "plot", "watch", "report"])
def test_help_shows_examples_that_parse(cli, command):
    examples = cli(*command.split(), "--help").out.partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        program, *arguments = shlex.split(example)
        assert program == "olympus-obs"
        options = build_parser().parse_args(arguments)
        assert options.action.__name__ == (command or arguments[0])
