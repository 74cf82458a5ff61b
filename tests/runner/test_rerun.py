"""`olympus-obs rerun`."""

import json
from pathlib import Path

import pytest

import olympus_obs as oo
from tests.runner.records import info_of, logged, output_of
from tests.support import python

TRAINING = """
import argparse, json, pathlib, torch
from parts.data import SIZE
parser = argparse.ArgumentParser()
for name in ("--config", "--api-key", "--out"):
    parser.add_argument(name)
args = parser.parse_args()
SEED, LR = 0, 0.1
torch.manual_seed(SEED) if SEED is not None else torch.seed()
scale = float((pathlib.Path(__file__).parent / "scale.txt").read_text())
model = torch.nn.Linear(SIZE, 1)
optimizer = torch.optim.SGD(model.parameters(), LR)
for _ in range(json.load(open(args.config))["steps"]):
    optimizer.zero_grad()
    (model(torch.randn(SIZE)).square().sum() * scale).backward()
    optimizer.step()
pathlib.Path(args.out).write_text(str(len(args.api_key or "")))
"""


@pytest.fixture
def train(run):
    Path("parts").mkdir()
    Path("parts/data.py").write_text("SIZE = 2")
    Path("config.json").write_text('{"steps": 12}')
    Path("scale.txt").write_text("0.1")
    arguments = ("--config", "config.json", "--out", "run/length")
    return lambda *ours, its=(): run(TRAINING, *ours, its=(*arguments, *its))


def test_the_stored_files_run_though_the_originals_have_changed(train, command):
    train("--set", "LR=0.05")
    stored = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file()}
    Path("train.py").unlink()
    Path("parts/data.py").write_text("raise SystemExit(9)")
    Path("config.json").write_text('{"steps": 1}')
    status, _, err = command("rerun", "run", "--dir", "again")
    assert (status, logged("loss", "again")) == (0, logged("loss")) and "equal" in err
    assert info_of("again")["rerun"] == {"of": str(Path("run").resolve()), "verdict": "equal"}
    assert (
        Path("again/length").exists()
        and Path("again/source/parts/data.py").read_text() == "SIZE = 2"
    )
    assert {p: p.read_bytes() for p in Path("run").rglob("*.*") if p.is_file()} == stored
    assert command("rerun", "again", "--dir", "third", "--set", "SEED=1")[0] == 0
    assert (
        info_of("third")["parameters"]["LR"] == 0.05 and "verdict" not in info_of("third")["rerun"]
    )


def test_the_rerun_of_a_trial_stays_out_of_its_sweep(command):
    Path("train.py").write_text("print('loss: 0.5')")
    command("run", "--dir", "sweep/trial-1", "train.py")
    assert command("rerun", "sweep/trial-1")[0] == 0
    assert len([*Path("sweep").iterdir()]) == len([*Path().glob("sweep-trial-1-rerun-*")]) == 1


def test_a_run_without_a_seed_differs_and_says_why(train, command):
    train("--set", "SEED=None")
    info = info_of()
    info["origin"]["packages"]["torch"] = "1.0"
    Path("run/run.json").write_text(json.dumps(info))
    status, _, err = command("rerun", "run")
    (folder,) = Path().glob("run-rerun-*")
    found = info_of(folder)["rerun"]
    assert (status, found["verdict"], found["global_step"]) == (1, "differs", 10)
    assert "no fixed seed" in found["cause"] and "another torch" in found["cause"]
    assert err.startswith("olympus-obs: packages that differ: torch 1.0 -> ") and "step 10" in err


def test_a_secret_has_to_be_given_again(train, command):
    train(its=["--api-key", "abc"])
    status, _, err = command("rerun", "run", "--dir", "again")
    assert status == 2 and "--set api_key=..." in err and not Path("again").exists()
    assert command("rerun", "run", "--dir", "again", "--set", "api_key=abcde")[0] == 0
    assert (Path("again/length").read_text(), info_of("again")["rerun"]["verdict"]) == (
        "5",
        "equal",
    )


def test_a_secret_constant_has_to_be_given_again(run, command):
    run("PASSWORD = 'abc'\nprint('score:', len(PASSWORD))")
    assert "--set PASSWORD=..." in command("rerun", "run")[2]
    assert command("rerun", "run", "--dir", "again", "--set", "PASSWORD=abcd")[0] == 1
    assert output_of("again") == "score: 4\n"


def test_a_scripts_own_logger_leaves_the_stored_run_alone(run, command):
    run(
        "import olympus_obs as oo\n"
        "obs = oo.ObserverList(oo.Loss(), oo.Logger('run', 1))\n"
        "for step in obs.steps(2):\n"
        "    obs.record(loss=0.5)\n"
    )
    rows = oo.read_log("run")
    assert command("rerun", "run", "--dir", "again")[0] == 0
    assert (oo.read_log("run"), info_of("again")["rerun"]["verdict"]) == (rows, "equal")


def test_what_cannot_run_again_gets_one_line(run, command):
    run("print('loss 0.5')")
    old = Path(__file__).parents[1] / "formats/v2/tuned"
    cases = {"no run's folder": ["gone"], "no record of its origin": [old]}
    for says, words in (cases | {"a new folder": ["run", "--dir", "run"]}).items():
        status, _, err = command("rerun", *words)
        assert (status, err.count("\n")) == (2, 1) and says in err
    assert "only command that runs stored code" in " ".join(command("rerun", "-h")[1].split())


WARMED_UP = """
import torch
torch.manual_seed(0)
decay, noise = map(float, open("numbers.txt").read().split())
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
for step in range(40):
    optimizer.param_groups[0]["lr"] = 1e-6 if step < 10 else 0.1
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(torch.randn(4, 2)), torch.ones(4, 1) + noise).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("numbers", "verdict", "says"),
    [
        ("2 0", "differs", "AdamW.weight_decay was 0.01 and is 2.0"),
        ("0.01 1e-6", "close", "at step 10 the logs part"),
    ],
)
def test_a_small_first_difference_is_rounding_only_under_the_same_settings(
    run, command, numbers, verdict, says
):
    Path("numbers.txt").write_text("0.01 0")
    run(WARMED_UP)
    Path("numbers.txt").write_text(numbers)
    status, _, err = command("rerun", "run", "--dir", "again")
    assert (status, info_of("again")["rerun"]["verdict"]) == (verdict == "differs", verdict)
    was, now = (logged("loss", folder)[-1][1] for folder in ("run", "again"))
    assert says in err and f"the last loss was {was:#.4g} and is {now:#.4g}" in err


def test_a_rerun_imports_no_package_that_the_run_did_not(tmp_path):
    (tmp_path / "train.py").write_text("print('loss: 0.5')")
    python("-m", "olympus_obs", "run", "--dir", "run", "train.py", cwd=tmp_path)
    python("-m", "olympus_obs", "rerun", "run", "--dir", "again", cwd=tmp_path)
    found = python("-m", "olympus_obs", "diff", "run", "again", cwd=tmp_path).stdout
    assert "The same: parameters, origin, packages, source, results." in found
