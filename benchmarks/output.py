"""What `olympus-obs run` adds to a script's start and to its output.

python benchmarks/output.py [--quick]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

TRAINING = """
import torch
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(torch.ones(2, 4)), torch.tensor([0, 1])).backward()
    optimizer.step()
step()
"""
#: It gives the microseconds that a printed line adds to a step, from stretches with and without
#: one. Some milliseconds of other work, not counted, leave the caches as a real step does.
PRINTING = f"""{TRAINING}
import statistics, time
work, seconds = torch.ones(512, 512), {{False: [], True: []}}
for ten in range(N // 10):
    prints, took = ten // 5 % 2 == 1, 0
    for n in range(10 * ten, 10 * ten + 10):
        work @ work
        began = time.thread_time()
        step()
        if prints:
            print(f"Epoch [1/5], Step [{{n}}/{{N}}], Loss: {{1 / n:.4f}}")
        took += time.thread_time() - began
    seconds[prints].append(took / 10)
added = statistics.median(seconds[True]) - statistics.median(seconds[False])
open("added", "w").write(str(1e6 * added))
"""
OUTPUTS = {
    "lines of text": ("print('loss 0.5')\nfor n in range(N): print('sample', n, 'is done')", 10**6),
    "lines with a value": ("for n in range(N): print(f'step {n} loss {1 / (n + 1)}')", 10**6),
    "characters in a line": ("print('loss 0.5')\nprint('x' * N)", 10**8),
}


def measure(folder, text, rounds):
    """For `python` and for `run`: the best seconds, the peak of memory in MB, and `added`."""
    Path(folder, "script.py").write_text(text)
    results = [[], []]
    for _ in range(rounds):
        for found, how in zip(results, ([], ["-m", "olympus_obs", "run"]), strict=True):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            began = time.perf_counter()
            process = subprocess.Popen([sys.executable, *how, "script.py"], cwd=folder, **quiet)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            assert not process.returncode
            seconds, added = time.perf_counter() - began, Path(folder, "added")
            found.append(
                (seconds, usage.ru_maxrss / 1024, added.exists() and float(added.read_text()))
            )
    return [[min(column) for column in zip(*found, strict=True)] for found in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    quick = parser.parse_args().quick
    os.environ.update(PYTHONPATH=str(Path(__file__).resolve().parents[1]), OMP_NUM_THREADS="1")
    rounds, rows = 1 if quick else 5, []
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"with torch": TRAINING, "without": "print('loss 0.5')"}.items():
            bare, ours = measure(folder, text, rounds)
            print(f"Start and end, {name}: {ours[0] - bare[0]:.2f} s more than {bare[0]:.2f} s")
        bare, ours = measure(folder, f"N = {400 if quick else 2000}\n{PRINTING}", rounds)
        added = ours[2] - bare[2]
        print(f"A printed line at each step: {added:.0f} us, or {added / 5000:.1%} of 5 ms\n")
        for name, (text, full) in OUTPUTS.items():
            for size in (full // 1000, full // 100) if quick else (full // 10, full):
                bare, ours = measure(folder, f"N = {size}\n{text}", 1)
                rows.append([f"{size:,} {name}", bare[0], ours[0], ours[1] - bare[1]])
    print(tabulate(rows, ["output", "python, s", "run, s", "more memory, MB"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
