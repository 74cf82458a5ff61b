import shutil
import subprocess

import pytest

from tests.views.readers import Page, cells
from tests.views.sample_runs import describe

SCRIPT = "import torch\n\nLR = 0.1\nfor step in range(9):\n\ttrain()\n"
EDITED = SCRIPT.replace("0.1", "0.2  # <b>")


def record(folder, files, packages, commit="abc", **info):
    origin = {"command": ["train.py", folder.name], "python": "3.11.2", "packages": packages}
    origin["git"] = {"commit": commit, "dirty": False}
    listed = {name: {"module": "__main__" if "train" in name else name} for name in files}
    describe(folder, origin=origin, source={"files": listed, "left_out": []}, **info)
    for name, text in files.items():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / name).write_bytes(text.encode())


@pytest.fixture
def pair(runs):
    old, new = {"torch": "2.6.0", "tqdm": "4.1"}, {"torch": "2.7.0", "tqdm": "4.1", "timm": "1"}
    record(
        runs / "a", {"train.py": SCRIPT, "lib/x.py": "x = 1\n"}, old, parameters={"n": 1, "k": 2}
    )
    files = {"train.py": EDITED, "lib/x.py": "\ufeffx = 1\r\n"}
    record(runs / "b", files, new, commit="def", parameters={"n": True, "k": 2, "m": None})
    return runs / "a", runs / "b"


def test_it_gives_what_differs_and_nothing_else(cli, pair):
    out = cli("diff", *pair).out
    lines = cells(out)
    for line in (
        ["n", "1", "true"],
        ["m", "not set", "null"],
        ["command", "train.py a", "train.py b"],
        ["git", "abc", "def"],
        ["torch", "2.6.0", "2.7.0"],
        ["timm", "not imported", "1"],
        ["last validation_loss", "0.8000", "0.5000", "-0.3000"],
        ["best validation_loss", "0.4000", "0.5000", "0.1000"],
    ):
        assert line in lines
    assert not {"k", "tqdm", "python", "last loss"} & {line[0] for line in lines}
    assert "x.py" not in out


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
def test_the_source_is_a_diff_that_patch_applies(cli, pair):
    subprocess.run(["patch", "-p1"], input=cli("diff", *pair).out.encode(), cwd=pair[0] / "source")
    assert (pair[0] / "source/train.py").read_text() == EDITED


def test_a_copy_under_another_name_is_compared_with_its_original(cli, runs):
    record(runs / "a", {"train.py": SCRIPT}, {})
    record(runs / "b", {"train2.py": SCRIPT + "\x1b[2J\x0c\n"}, {})
    out = cli("diff", runs / "a", runs / "b").out
    changed = [line for line in out.splitlines() if line[:1] in ("+", "-") and "----" not in line]
    assert changed == ["--- a/train.py", "+++ b/train2.py", "+\\x1b[2J\\x0c"]


def test_no_file_outside_the_copy_is_read(cli, pair, tmp_path):
    record(pair[1], {"train.py": SCRIPT, "../../outside.py": "private"}, {})
    (pair[1] / "source/train.py").unlink()
    (pair[1] / "source/train.py").symlink_to(pair[1].parent / "outside.py")
    out = cli("diff", *pair).out
    assert "private" not in out
    assert "Not compared: the run has no copy of b/train.py." in out


def test_it_says_what_is_the_same_and_what_an_older_folder_lacks(cli, pair):
    same = "The same: parameters, origin, packages, source, results.\n"
    assert cli("diff", pair[0], pair[0]).out == same
    describe(pair[0])
    shutil.rmtree(pair[0] / "source")
    out = cli("diff", *pair).out
    assert "Not recorded in a, so not compared: origin, packages, source." in out
    assert "2.7.0" not in out


def test_a_folder_of_runs_is_refused(refusal, runs):
    assert "holds 2 runs" in refusal("diff", runs, runs / "a")


def test_the_page_has_each_variant_of_the_code_once(cli, pair, runs, tmp_path):
    pytest.importorskip("matplotlib")
    shutil.copytree(pair[1], runs / "c")
    cli("report", runs, "--keys", "loss", "-o", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert "b, c, against a" in page.texts
    assert page.texts.count("+LR = 0.2  # <b>") == 1
    assert any(["torch", "2.6.0", "2.7.0"] in table for table in page.tables)
