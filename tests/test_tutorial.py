"""Follows docs/tutorial.md as its reader would, and holds the output that it shows to the real one.

A python block is a file, a diff block edits the latest file, and a console block has commands with
their output, in which `...` stands for anything.
"""

import re

import pytest

from tests.support import ROOT, untimed_log
from tests.warm import shell

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
TIMING = re.compile(r"[\d.,]+ (?:us|ms|s|MiB|samples/s|it/s)\b|\d+%|\d{4}-\S+ \S+ UTC")
DECIMAL = r"\d+\.\d{3,}"


def follow(page, folder):
    """Each command, with the output that the page shows and the real one."""
    for language, text in BLOCK.findall(page):
        if language == "python":
            path = folder / re.match(r"# file: (\S+)", text)[1]
            path.write_text(text)
        elif language == "diff":
            apply(text, path)
        elif language == "console":
            for command, shown in COMMAND.findall(text):
                status, output = shell(command, folder)
                assert status == (137 if "CRASH" in command else 0), output
                output = output.replace(str(folder), "/home/you") + "Killed\n" * bool(status)
                yield command, shown, output


def apply(diff, path):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def comparable(output):
    """Without what depends on the machine's speed, and without the layout, which follows that."""
    output = re.sub(r".*data-bound.*", "", output)
    output = re.sub(r"(?m)^ *0\.3 .*", "", output)  # At this rate, a last bit changes every number.
    return " ".join(re.sub("--+", "--", TIMING.sub("TIME", output)).split())


def check(transcript):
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


def test_the_tutorial(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    transcript = list(follow(page, tmp_path))
    assert len(transcript) == page.count("\n$ ")
    check(transcript)
    assert untimed_log(tmp_path / "runs/killed") == untimed_log(tmp_path / "runs/wrapped")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_readme_shows_what_its_script_gets(tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (transcript,) = follow((ROOT / "README.md").read_text().split("```python")[0], tmp_path)
    check([transcript])
