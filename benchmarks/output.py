"""What `olympus-obs run` adds to a script that prints very much.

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

OUTPUTS = {
    "lines of text": ("print('loss 0.5')\nfor n in range(N): print('sample', n, 'is done')", 10**6),
    "lines with a value": ("for n in range(N): print(f'step {n} loss {1 / (n + 1)}')", 10**6),
    "characters in a line": ("print('loss 0.5')\nprint('x' * N)", 10**8),
}


def measure(folder, text):
    """For `python` and for `run`: the seconds, and the peak of memory in MB."""
    Path(folder, "script.py").write_text(text)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for how in [], ["-m", "olympus_obs", "run"]:
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *how, "script.py"], cwd=folder, **quiet)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        assert not process.returncode
        yield time.perf_counter() - began, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    quick = parser.parse_args().quick
    os.environ.update(PYTHONPATH=str(Path(__file__).resolve().parents[1]), OMP_NUM_THREADS="1")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (text, full) in OUTPUTS.items():
            for size in (full // 1000, full // 100) if quick else (full // 10, full):
                bare, ours = measure(folder, f"N = {size}\n{text}")
                rows.append([f"{size:,} {name}", bare[0], ours[0], ours[1] - bare[1]])
    print(tabulate(rows, ["output", "python, s", "run, s", "more memory, MB"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
