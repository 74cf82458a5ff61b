"""Reading what `run` has stored, and a script to begin with."""

import json
from pathlib import Path

import olympus_obs as oo

MODEL = """
import sys, torch, olympus_obs as oo
from torch.nn.functional import cross_entropy
from tests.runner.loops import *
model = network()
optimizer = sgd(model)
"""


def info_of(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())


def output_of(folder="run"):
    return Path(folder, "output.log").read_text()


def logged(name, folder="run"):
    return [(row["global_step"], row[name]) for row in oo.read_log(folder) if name in row]
