"""Sweeps whose trials are real runs."""

import csv
import io
import shlex
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import olympus_obs as oo

PRINTS = """
import argparse, os, time
SEED = 0
parser = argparse.ArgumentParser()
parser.add_argument("--learning-rate", type=float, default=1)
parser.add_argument("--out")
args = parser.parse_args()
assert not args.out or os.path.isdir(os.path.dirname(args.out)) or "best" in args.out
for epoch in 1, 2:
    print(f"epoch {epoch} loss {args.learning_rate / epoch + SEED}")
    time.sleep(100 * (args.learning_rate > 50))
"""
TRAINS = """
import sys, time, torch
import olympus_obs as oo
from torch.utils.data import DataLoader
LR = 0.0
weight = torch.zeros((), requires_grad=True)
loader = DataLoader(torch.ones(2), num_workers=1)
obs = oo.ObserverList(oo.Loss(), oo.Logger(sys.argv[1]))
for epoch in obs.epochs(2):
    for x in obs.batches(loader):
        loss = (weight - x).square().sum()
        weight.data -= LR * torch.autograd.grad(loss, weight)[0]
        obs.record(loss=loss)
        if LR == 9:
            open("ready", "w").close()
            time.sleep(100)
    obs.publish(distance=1 - weight.item())
"""


def test_printed_values_over_seeds_and_the_best_command(real):
    real.script(PRINTS)
    options = "--vary learning-rate=4,2 --vary SEED=1,2 --minimize script_loss --jobs 2"
    out = real.sweep(options, arguments=["--out", "{dir}/model"]).out
    assert real.rows("best") == [3, 4, 2, 3]
    assert real.info(3)["parameters"] == {"SEED": 1, "learning_rate": 2, "out": "s/trial-3/model"}
    assert (
        Path("s/trial-3/output.log").read_text().startswith("epoch 1 loss 3.0\nepoch 2 loss 2.0\n")
    )
    table = real.command("compare", "s", "--over", "SEED", "--format", "csv").out
    found = {r["learning_rate"]: r for r in csv.DictReader(io.StringIO(table))}
    assert float(found["2.0"]["best script_loss mean"]) == 2.5
    assert float(found["2.0"]["best script_loss std"]) == pytest.approx(statistics.stdev([2, 3]))
    best = shlex.split(out.partition("To run it again: olympus-obs")[2].splitlines()[0])
    again = subprocess.check_output([sys.executable, "-m", "olympus_obs", *best], text=True)
    assert "epoch 2 loss 2.0" in again


def test_an_unknown_name_gets_one_line_and_a_pruned_log_is_whole(real):
    real.script(PRINTS + "exec('')")  # So only a trial can tell the names.
    assert "It has SEED, learning_rate" in real.refusal("--vary lr=1,2 --vary rate=1")
    real.sweep("--vary learning_rate=1,2,3,99 --minimize script_loss --prune")
    assert real.rows("status")[3] == real.info(4)["status"] == "pruned"
    assert [row["script_loss"] for row in oo.read_log("s/trial-4")] == [99]
    assert "epoch 1 loss 99.0" in Path("s/trial-4/output.log").read_text()


def test_the_last_words_of_a_crash_are_kept(real):
    real.script("import os\nN = 1\nprint('loss 0.5')\nos.write(2, b'bad')\nos.kill(os.getpid(), 9)")
    real.sweep("--vary N=1", status=1)
    assert Path("s/trial-1/output.log").read_text().endswith("bad\n")


def test_a_script_with_its_own_logger_and_loader_workers(real):
    real.script(TRAINS)
    options = ["--vary", "LR=0.25,9", "--minimize", "distance", "--jobs", "2", "train.py", "{dir}"]
    command = [sys.executable, "-m", "olympus_obs", "sweep", "--dir", "s", *options]
    real.processes.append(sweep := subprocess.Popen(command, stdout=subprocess.DEVNULL))
    real.until(lambda: Path("ready").exists() and real.rows("status")[0] != "running")
    sweep.send_signal(signal.SIGKILL)
    real.until(lambda: not real.others_here())
    assert (real.rows("status")[0], real.rows("best")[0]) == ("complete", 0.5**4)
