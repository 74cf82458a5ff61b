"""Timing contenders in turns, so that a busy moment of the machine hits all alike."""

import gc
import importlib.util
import logging
import math
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
from tabulate import tabulate


def prepare():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    gc.freeze()  # Or a collection's walk through all the imported peers lands on one contender.


def other_version(folder):
    """The package in `folder`, imported under another name."""
    path = Path(folder, "olympus_obs", "__init__.py")
    spec = importlib.util.spec_from_file_location("released_obs", path)
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def race(contenders, rounds):
    """Each one's best seconds, and its result. A contender sets up, and returns what is timed."""
    seconds, results = dict.fromkeys(contenders, math.inf), {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            work = contender()
            began = time.perf_counter()
            results[name] = work()
            seconds[name] = min(seconds[name], time.perf_counter() - began)
    return seconds, results


@contextmanager
def counting_calls():
    """Gives a function for the Python calls so far, among them each resumption of a generator."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        yield lambda: calls
    finally:
        sys.setprofile(None)


def check_agreement(results, tolerance=1e-4):
    (_, first), *others = results.items()
    for name, result in others:
        if not all(
            math.isclose(a, b, rel_tol=tolerance) for a, b in zip(first, result, strict=True)
        ):
            raise SystemExit(f"{name} gives {result}, not {first}.")


def show(title, seconds, steps=1, unit=("us", 1e6)):
    """The ratios are to the first contender."""
    first = next(iter(seconds.values()))
    rows = [
        (name, f"{s / steps * unit[1]:,.2f}", f"{s / first:.2f}") for name, s in seconds.items()
    ]
    headers, align = (title, unit[0], "ratio"), ("left", "right", "right")
    print(tabulate(rows, headers, disable_numparse=True, colalign=align), end="\n\n", flush=True)
