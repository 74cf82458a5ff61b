"""The code of the docs runs, their links lead somewhere, and the examples do what they say."""

import gzip
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import sklearn.datasets
import torch

import olympus_obs as oo
from tests.jobs import killed_at, resumes_of
from tests.support import ENVIRONMENT, ROOT, untimed_log
from tests.warm import shell, warm_python

EXAMPLES = ROOT / "docs/examples"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The model, loaders and functions from which all examples go on.
SHARED = BLOCK.search((ROOT / "docs/loops.md").read_text())[2].rpartition("\nobs = ")[0]
SEEDS = """
for lr in (0.1, 0.5):
    for seed in range(2):
        validation = oo.Validation(held_out, loss_fn=F.cross_entropy)
        observers = oo.Loss(), validation, oo.Logger(f"runs/lr{lr}-seed{seed}")
        train(oo.ObserverList(*observers, task=model, parameters={"lr": lr, "seed": seed}))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if "```python" in p.read_text() and p.name != "tutorial.md"],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page, folder):
    shutil.copy(EXAMPLES / "plain.py", "train.py")
    script, commands = [SHARED, SEEDS * (page.name == "results.md")], ["python page.py"]
    for language, code in BLOCK.findall(page.read_text()):
        if file := re.match(r"# file: (\S+)", code):
            (folder / file[1]).write_text(code)
        elif language == "python":
            script.append(code)
        elif language == "sh" and code.startswith("olympus-obs"):
            commands.append(code)
    (folder / "page.py").write_text("\n".join(script))
    status, output = shell("\n".join(commands), folder)
    assert status == 0 and "ObserverWarning" not in output, output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_table_of_findings_has_every_code():
    page = (ROOT / "docs/health.md").read_text()
    rules = "".join(path.read_text() for path in ROOT.glob("olympus_obs/health/rules/*.py"))
    codes = set(re.findall(r'^    code = "(.*)"', rules, re.MULTILINE))
    assert set(re.findall(r"^\| `([a-z-]+)` ", page, re.MULTILINE)) == codes
    assert f"{len(codes)} such mistakes" in PAGES[0].read_text()


def run_example(name, *args):
    argv, sys.argv = sys.argv, [name, *map(str, args)]
    try:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    finally:
        sys.argv = argv


def final_state(directory):
    model = torch.load(oo.Checkpointer(directory, {}).latest_path)["objects"]["model"]
    return {name: tensor.tolist() for name, tensor in model.items()}, untimed_log(directory)


def test_digits(folder, capsys):
    with killed_at(60):
        run_example("digits.py", "--epochs", 10)
    run_example("digits.py", "--epochs", 10)
    assert resumes_of(folder / "runs/digits") == [(45, {}, "equal")]
    assert float(re.search(r"\naccuracy +\S+ +(\S+)", capsys.readouterr().out)[1]) > 0.9


def test_fashion_mnist_reads_idx_files_and_checks_itself(folder, capsys):
    pixels = np.random.default_rng(0).integers(0, 256, 150 * 28 * 28, np.uint8).tobytes()
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
        labels = bytes(8) + bytes(range(10)) * 15
        (folder / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    with killed_at(3):
        run_example("fashion_mnist.py", folder)
    run_example("fashion_mnist.py", folder)
    assert resumes_of(folder / "runs/fashion") == [(2, {}, "unchecked")]
    assert "All 150 images at once" in capsys.readouterr().out


def test_the_language_model_resumes_exactly(folder, monkeypatch):
    def clip(*args):
        if next(updates) == 25:
            raise KeyboardInterrupt
        return clip_grad_norm(*args)

    updates, clip_grad_norm = iter(range(1000)), torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clip)
    with pytest.raises(KeyboardInterrupt):
        run_example("language_model.py", "--run", "broken", "--steps", 30)
    for run in ("broken", "whole"):
        run_example("language_model.py", "--run", run, "--steps", 30)
    assert next(updates) == 26 + 10 + 30
    assert [changed for _, changed, _ in resumes_of(folder / "broken")] == [{}]
    assert final_state(folder / "broken") == final_state(folder / "whole")


@pytest.mark.parametrize(("name", "status"), [("grid", "stopped"), ("optuna", "pruned")])
def test_searches(folder, capsys, monkeypatch, name, status):
    pixels, labels = sklearn.datasets.load_digits(return_X_y=True)
    monkeypatch.setattr(sklearn.datasets, "load_digits", lambda **_: (pixels[:320], labels[:320]))
    for module in ("digits", "grid_search"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    if name == "grid":  # The other one's study is in memory, so it has nothing to resume.
        with killed_at(7):
            run_example("grid_search.py")
    run_example(f"{name}_search.py")
    assert name != "grid" or resumes_of(folder / "runs/grid/trial-0") == [(4, {}, "unchecked")]
    printed = capsys.readouterr().out
    assert re.match(r"trial +lr +width +best validation_loss", printed)
    assert status in printed


def test_torchrun_restarts_a_job_whose_rank_was_killed(folder):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun = ["-m", "torch.distributed.run", *options, "--no-python", *warm_python()]
    torchrun += [str(EXAMPLES / "ddp.py"), "--epochs", "8", "--folder"]
    command = [sys.executable, *torchrun, "killed"]
    job = subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)
    try:
        deadline = time.monotonic() + 120
        while not any(folder.glob("killed/checkpoints/*epoch[2-9]*.pt")):
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        ranks = subprocess.check_output(["pgrep", "-P", str(job.pid)]).split()
        os.kill(int(ranks[-1]), signal.SIGKILL)
        errors = job.communicate(timeout=150)[1]
    finally:
        job.terminate()
    assert job.returncode == 0, errors
    assert ("Resuming after" in errors, "ObserverWarning" in errors) == (True, False)
    assert shell(shlex.join(["python", *torchrun, "whole"]), folder)[0] == 0
    assert final_state(folder / "killed") == final_state(folder / "whole")
    assert json.loads((folder / "killed/run.json").read_text())["status"] == "complete"
