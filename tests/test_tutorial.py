"""Follows docs/tutorial.md as its reader would, and holds the output that it shows to the real one.

A python block is a file, a diff block edits `train.py`, and a console block has commands with their
output, in which `...` stands for anything.
"""

import json
import multiprocessing
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import olympus_obs as oo
from tests.support import ROOT, python, untimed_log

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.*(?:\n> .*)*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
TIMING = re.compile(r"[\d.,]+ (?:us|ms|s|MiB|samples/s|it/s)\b|\d+%|\d{4}-\S+ \S+ UTC")
DECIMAL = r"\d+\.\d{3,}"


def follow(page):
    """Each command, with the output that the page shows and the real one."""
    for language, text in BLOCK.findall(page):
        if language == "python":
            Path(re.match(r"# file: (\S+)", text)[1]).write_text(text)
        elif language == "diff":
            apply(text, Path("train.py"))
        elif language == "console":
            for command, shown in COMMAND.findall(text):
                yield command, shown, "".join(execute(*each) for each in expanded(command))


def apply(diff, path):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def expanded(command):
    """The value of CRASH and the arguments, for each Python that a shell would start."""
    functions = """python() { echo "'$CRASH'" "$@"; }; olympus-obs() { python -m "$@"; }\n"""
    lines = subprocess.check_output(["bash", "-c", functions + command.replace("\n>", "\n")])
    return map(shlex.split, lines.decode().splitlines())


def execute(crash, *arguments):
    """In a process of its own, which is forked so that it need not import torch again."""
    process = multiprocessing.get_context("fork").Process(target=start, args=(crash, arguments))
    process.start()
    process.join()
    output = Path("output").read_text().replace(os.getcwd(), "/home/you")
    assert process.exitcode == (-9 if crash else 0), output
    return output + "Killed\n" * bool(crash)


def start(crash, arguments):
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    os.environ.update({"CRASH": crash} if crash else {})
    sys.argv, sys.path[0] = list(arguments), os.getcwd()
    if arguments[0] == "-m":
        runpy.run_module("olympus_obs", run_name="__main__")
    else:
        runpy.run_path(arguments[0], run_name="__main__")


def comparable(output):
    """Without what depends on the machine's speed, and without the layout, which follows that."""
    output = re.sub(r".*data-bound.*", "", output)
    return " ".join(re.sub("--+", "--", TIMING.sub("TIME", output)).split())


def test_the_tutorial(tmp_path):
    pytest.importorskip("plotext")
    transcript = json.loads(python("-u", __file__, cwd=tmp_path).stdout)
    assert len(transcript) == (ROOT / "docs/tutorial.md").read_text().count("\n$ ")
    for command, shown, real in transcript:
        assert "Warning" not in comparable(real), real
        shown = comparable(shown)
        pieces = [re.split(DECIMAL, part.strip()) for part in shown.split("...")]
        pattern = ".*?".join(f"({DECIMAL})".join(map(re.escape, each)) for each in pieces)
        found = re.fullmatch(pattern, comparable(real))
        assert found, f"$ {command}\n{real}"
        # Another processor rounds otherwise, which may turn one prediction of the 517.
        numbers = pytest.approx(list(map(float, re.findall(DECIMAL, shown))), abs=0.0025)
        assert list(map(float, found.groups())) == numbers, f"$ {command}\n{real}"
    assert untimed_log(tmp_path / "runs/killed") == untimed_log(tmp_path / "runs/validated")
    assert oo.read_runs(tmp_path / "runs/plain")[0]["best_validation_loss"] == pytest.approx(
        0.4041, abs=0.0025
    )
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "lr=0.01 (n=3)" in (tmp_path / "report.html").read_text()


if __name__ == "__main__":
    import gc

    import matplotlib.figure  # noqa: F401
    import sklearn.datasets  # noqa: F401
    import torch._dynamo  # noqa: F401

    gc.freeze()  # Or each child would go through all of that, and so copy it, to collect garbage.
    print(json.dumps(list(follow((ROOT / "docs/tutorial.md").read_text()))))
