"""A script's parameters, and `--set`."""

import traceback
from pathlib import Path

import pytest

from tests.runner.records import MODEL, info_of, logged, output_of

CONSTANTS = """\
LR, DECAY = 0.1, 0
EPOCHS: int = 2
name, fast, sizes, limit = "a", False, (4, 8), None
TOKENS = 4 * 1024
config = {"model": {"depth": 2}, "seen": 0, "history": [], "device": str(LR)}
batch = 32
batch //= 2
steps = total = calls = 0
best, losses, twice, replaced = float("inf"), [], 1, 1
twice = 2
replaced = len(name)
def count(LR=0):
    global calls
    calls += 1
    EPOCHS = LR = 7
if __name__ == "__main__":
    SEED = 1
    for epoch in range(EPOCHS):
        steps += 1
        total = total + 1
        config["seen"] += 1
        count()
    print(f"loss {LR * config['model']['depth']}")
"""
FOUND = {"LR": 0.1, "DECAY": 0, "EPOCHS": 2, "name": "a", "fast": False, "sizes": [4, 8]}
FOUND |= {"limit": None, "TOKENS": 4096, "config": {"model": {"depth": 2}}, "batch": 16, "SEED": 1}

PARSER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
parser.add_argument("--learning-rate", dest="lr", default=0.1)
parser.add_argument("--kind", choices=["a", "b"], default="a")
parser.add_argument("--layers", type=int, nargs="+", default=[1])
parser.add_argument("--no-cuda", dest="cuda", action="store_false")
parser.add_argument("--amp", type=bool, default=True)
parser.add_argument("--hf-token", dest="login")
parser.add_subparsers(dest="task").add_parser("fit").add_argument("--depth", type=int, default=1)
args = parser.parse_args()
print("loss", 0.5, args.login)
"""


def sets(*assignments):
    return [word for each in assignments for word in ("--set", each)]


def test_constants_are_parameters_and_counters_are_not(run):
    assert run(CONSTANTS)[:2] == (0, "loss 0.2\n")
    assert info_of()["parameters"] == FOUND


def test_constants_are_changed_as_an_edit_would(run):
    changes = "LR=1e-3 DECAY=0.5 EPOCHS=1e1 name=7 fast=true sizes=1,2 limit=5 batch=8 SEED=-2"
    assert run(CONSTANTS, *sets(*changes.split(), "config.model.depth=3"))[1] == "loss 0.003\n"
    changed = {"LR": 0.001, "DECAY": 0.5, "EPOCHS": 10, "name": "7", "fast": True, "sizes": [1, 2]}
    changed |= {"limit": 5, "batch": 4, "SEED": -2, "config": {"model": {"depth": 3}}}
    assert info_of()["parameters"] == FOUND | changed
    assert Path("run/source/train.py").read_text() == CONSTANTS


def test_a_constant_has_its_value_from_when_training_began(run):
    run(MODEL + "RATE = 1\nRATE *= 2\nfit(model, epochs=1)\nRATE *= 2\nLATE = 3")
    assert info_of()["parameters"] == {"RATE": 2, "LATE": 3}


def test_a_traceback_keeps_its_lines(run):
    with pytest.raises(ZeroDivisionError) as caught:
        run("sizes = [\n1,\n]\nprint('loss 0.5')\n1 / sizes[0]", "--set", "sizes=[0]")
    assert traceback.extract_tb(caught.tb)[-1].lineno == 5 and info_of()["status"] == "failed"
    assert "line 5" in output_of() and "olympus_obs" not in output_of()


def test_arguments_are_converted_by_their_parser(run):
    changes = sets("batch-size=8", "learning_rate=0.5", "kind=b", "layers=2,3", "no_cuda=true")
    changes += sets("amp=false", "depth=4", "login=s3cretv4lue")
    assert run(PARSER, *changes, its=["--kind", "a", "fit"])[1] == "loss 0.5 s3cretv4lue\n"
    parsed = {"batch_size": 8, "lr": 0.5, "kind": "b", "layers": [2, 3], "cuda": False}
    parsed |= {"amp": False, "login": "***", "task": "fit", "depth": 4}
    assert info_of()["parameters"] == parsed
    assert not [p for p in Path("run").rglob("*.*") if "s3cretv4lue" in p.read_text()]


@pytest.mark.parametrize(
    ("text", "change", "says"),
    [
        (PARSER, "batch_size=x", "invalid int value"),
        (PARSER, "kind=c", "invalid choice"),
        (PARSER, "rate=1", "It has batch_size, lr, kind"),
        (CONSTANTS, "EPOCHS=2.5", "whole number"),
        (CONSTANTS, "fast=maybe", "true or false"),
        (CONSTANTS, "steps=1", "It has LR, DECAY"),
        (MODEL + "A = 1\nfit(model)\nprint('trained')", "B=1", "It has A."),
    ],
)
def test_a_bad_change_gets_one_line_and_no_run(run, text, change, says):
    status, out, err = run(text, "--set", change, its=["--batch-size", "1"])
    assert (status, err.count("\n"), Path("run").exists()) == (2, 1, False)
    assert err.startswith("olympus-obs: --set ") and says in err and "trained" not in out


def test_arguments_that_no_parser_reads_are_kept_as_the_command(run):
    run("N = 1\nprint('loss 0.5')", its=["--api-key", "abc", "-n", "3"])
    assert info_of()["parameters"] == {"command": "train.py --api-key '***' -n 3", "N": 1}


def test_a_module_runs_as_with_python_m(command):
    Path("tool").mkdir()
    Path("tool/__init__.py").write_text("SCALE = 2")
    Path("tool/fit.py").write_text(
        "import sys\nfrom . import SCALE\nLR = 0.1\n"
        "print(__name__, __spec__.name, sys.argv[0] == __file__, sys.argv[1:], 'loss:', LR * SCALE)"
    )
    out = command("run", "--dir", "run", "--set", "LR=2", "-m", "tool.fit", "-m")[1]
    assert out == "__main__ tool.fit True ['-m'] loss: 4.0\n"
    assert info_of()["source"]["files"].keys() >= {"tool/__init__.py", "tool/fit.py"}
    assert command("run", "-m", "tool.gone") == (2, "", "olympus-obs: No module named tool.gone.\n")


HYDRA = """
import hydra
@hydra.main(config_path=".", config_name="config")
def main(config):
    print("loss", config.lr * config.model.depth)
main()
"""


def test_hydra_gives_nested_parameters_and_a_run_for_each_job(run, command):
    Path("model").mkdir()
    for depth, name in enumerate(("small", "large"), 1):
        Path(f"model/{name}.yaml").write_text(f"depth: {depth}\nrate: ${{lr}}")
    Path("config.yaml").write_text("defaults: [_self_, model: small]\nlr: 1\nhome: ${oc.env:HOME}")
    status, _, err = run(HYDRA, "--set", "model.width=3")
    assert status == 2 and "It has lr, home, model.depth" in err
    assert run(HYDRA, "--set", "model=large", its=["-m", "lr=0.5,0.25"])[0] == 0
    for folder, lr in (("run/job-0", 0.5), ("run/job-1", 0.25)):
        expected = {"lr": lr, "home": "${oc.env:HOME}", "model": {"depth": 2, "rate": lr}}
        assert info_of(folder)["parameters"] == expected
        assert (logged("script_loss", folder), output_of(folder)) == (
            [(0, 2 * lr)],
            f"loss {2 * lr}\n",
        )
    assert command("rerun", "run/job-1", "--dir", "again")[:2] == (0, "loss 0.5\n")


def test_a_value_that_is_printed_before_the_parser_runs_refuses_no_change(run):
    script = (
        "import argparse\n"
        "print('baseline acc: 0.5')\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--lr', type=float)\n"
        "print('loss:', parser.parse_args().lr)"
    )
    assert run(script, "--set", "lr=0.25")[0] == 0 and info_of()["parameters"] == {"lr": 0.25}
    assert run(script, "--set", "rate=0.25")[0] == 2


def test_optimizers_settings_are_recorded_beside_the_parameters(run, command):
    script = MODEL + (
        "adam = torch.optim.Adam(model.parameters(), lr=RATE, betas=(0.5, 0.9))\n"
        "torch.optim.lr_scheduler.LambdaLR(adam, lambda step: step / 10)\n"
        "fit(model, adam, epochs=1)\n"
        "for _ in range(2):\n"
        "    groups = [{'params': model[0].parameters(), 'lr': 0.5}, {'params': model[2].bias}]\n"
        "    fit(model, torch.optim.SGD(groups, 0.25, 0.5, nesterov=True), epochs=1)\n"
    )
    run(script.replace("RATE", "2e-4"))
    assert info_of()["parameters"] == {}
    assert info_of()["optimizers"] == {
        "Adam": {"lr": 2e-4, "betas": [0.5, 0.9], "eps": 1e-8, "weight_decay": 0},
        "SGD": {"lr": [0.5, 0.25], "momentum": 0.5, "nesterov": True}
        | {"dampening": 0, "weight_decay": 0},
    }
    assert "Adam.betas" in command("show", "run")[1]
    Path("run").rename("first")
    run(script.replace("RATE", "3e-4"))
    rows = [line.split() for line in command("diff", "first", "run")[1].splitlines()]
    assert [row for row in rows if row[:1] and row[0].startswith(("Adam.", "SGD."))] == [
        ["Adam.lr", "0.0002", "0.0003"]
    ]


CLASSES = """
from dataclasses import dataclass
class CFG:
    lr = 0.1
    doubled = lr * 2
    epochs = 5
    steps = 0
    _private = 1
CFG.epochs = 2
@dataclass(frozen=True)
class TrainConfig:
    width: int = 16
@dataclass
class Args:
    given: int = 1
@dataclass
class Options:
    parsed: int = 1
class Colors:
    red = 31
for _ in range(2):
    CFG.steps += 1
if __name__ == "__main__":
    config, args = TrainConfig(), Args(given=2)
    print("loss", CFG.doubled * config.width)
"""


def test_a_class_of_settings_holds_parameters(run):
    assert run(CLASSES, *sets("CFG.lr=0.25", "config.width=3"))[:2] == (0, "loss 1.5\n")
    assert info_of()["parameters"] == {"CFG": {"lr": 0.25, "epochs": 2}, "config": {"width": 3}}


@pytest.mark.parametrize(
    ("line", "is_lost"),
    [
        ("if config['kind'] == 'sgd': config['lr'] = 0.05", True),
        ("config.update(lr=0.05)", True),
        ("if config['kind'] == 'adam': config['lr'] = 0.05", False),
        ("config['lr'] *= 2", False),
        ("config['lr'] = min(config['lr'], 0.05)", False),
    ],
)
def test_a_value_that_the_script_replaces_before_it_trains_is_refused(run, line, is_lost):
    text = f"{MODEL}config = {{'lr': 0.1, 'kind': 'sgd'}}\n{line}\nfit(model, epochs=1)"
    status, _, err = run(text, "--set", "config.lr=0.3")
    assert (status != 0, "--set config.lr has no effect" in err) == (is_lost, is_lost)
