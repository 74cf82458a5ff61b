"""Time a step and memory over a very long run, and the cost of the import."""

import argparse
import io
import resource
import subprocess
import sys
import tempfile
import time

import torch
from tabulate import tabulate

import olympus_obs as oo

IMPORT = """
import time
began = time.perf_counter()
import torch
middle = time.perf_counter()
import olympus_obs as oo
oo.ObserverList, oo.Loss, oo.Accuracy, oo.Speed, oo.Progress
oo.Validation, oo.Logger, oo.Checkpointer
print(time.perf_counter() - middle, middle - began)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5_000_000)
    steps = parser.parse_args().steps
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT]) for _ in range(5)]
    own, torchs = min(tuple(map(float, run.split())) for run in runs)
    print(
        f"Importing the demo's observers: {own * 1e3:.0f} ms, after torch's {torchs * 1e3:.0f} ms\n"
    )

    torch.set_num_threads(1)
    context = {"predictions": torch.randn(64, 10), "targets": torch.randint(10, (64,))}
    context["loss"], rows = torch.tensor(1.0), []
    with tempfile.TemporaryDirectory() as directory:
        metrics = oo.Loss(), oo.Accuracy(), oo.F1(10), oo.Speed()
        obs = oo.ObserverList(*metrics, oo.Progress(file=io.StringIO()), oo.Logger(directory, 100))
        before = time.perf_counter()
        for step in obs.steps(steps):
            obs.record(**context)
            if step % (steps // 5) == 0:
                now, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                rows.append((step, (now - before) / (steps // 5) * 1e6, peak / 1024))
                before = now
    print(tabulate(rows, ("up to step", "us a step", "peak MiB"), floatfmt=".1f", intfmt=","))


if __name__ == "__main__":
    main()
