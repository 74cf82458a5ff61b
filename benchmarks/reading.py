"""How fast `olympus-obs` starts and reads a long log, beside plain JSON parsing.

    python benchmarks/reading.py [--rows 1000000] [--repeats 3] [--shape steps]

Every figure is of a whole process, imports included. Tasks take turns and each keeps its best
time, so that a busy machine slows all alike. Peak memory needs a POSIX system.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

from olympus_obs.runs.info import write_info
from olympus_obs.runs.rows import ROWS_FILE, encode_row

COMMAND = [sys.executable, "-m", "olympus_obs"]
PARSE = "import json, sys\nfor line in open(sys.argv[1]):\n    json.loads(line)"
SHAPES = {
    "steps": "1,000 step rows an epoch",
    "epochs": "one step row an epoch",
    "diverged": "as steps, with a loss of NaN throughout",
}


def rows(count: int, shape: str) -> Iterator[dict[str, Any]]:
    noise = random.Random(0).random
    per_epoch = 1 if shape == "epochs" else 1000
    for step in range(1, math.ceil(count * per_epoch / (per_epoch + 2)) + 1):
        place = {"global_step": step, "epoch": (step - 1) // per_epoch + 1}
        loss = math.nan if shape == "diverged" else step**-0.2 + noise() / 10
        values = {"loss": loss, "accuracy": 1 - step**-0.2 * noise(), "lr": 0.001}
        timings = {"step_time": noise() / 10, "samples_per_second": 1000 + noise()}
        yield {"kind": "step", **place, **values, **timings}
        if step % per_epoch == 0:
            yield {"kind": "epoch", **place, **values, "epoch_time": noise()}
            yield {"kind": "result", **place, "validation_loss": loss + 0.1}


def write_run(directory: Path, count: int, shape: str) -> str:
    directory.mkdir()
    modes = {"loss": "min", "accuracy": "max", "validation_loss": "min"}
    write_info(directory, {"status": "complete", "parameters": {"lr": 0.001}, "modes": modes})
    with (directory / ROWS_FILE).open("w") as file:
        file.writelines(map(encode_row, rows(count, shape)))
    return str(directory)


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shape", choices=SHAPES, default="steps")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        short = write_run(Path(scratch, "short"), 30, "epochs")
        long = write_run(Path(scratch, "long"), options.rows, options.shape)
        log = Path(long, ROWS_FILE)
        tasks = {
            "json.loads on each line": [sys.executable, "-c", PARSE, str(log)],
            "show": [*COMMAND, "show", long],
            "plot": [*COMMAND, "plot", long],
            "plot --output curves.png": [*COMMAND, "plot", long, "-o", f"{scratch}/curves.png"],
        }
        starts = [measure([*COMMAND, "show", short])[0] for _ in range(9)]
        rounds = [list(map(measure, tasks.values())) for _ in range(options.repeats)]
        megabytes = log.stat().st_size / 1e6
    times = [min(seconds for seconds, _ in each) for each in zip(*rounds, strict=True)]
    peaks = [max(peak for _, peak in each) for each in zip(*rounds, strict=True)]
    table = zip(tasks, times, (seconds / times[0] for seconds in times), peaks, strict=True)
    print(f"show on a short run: {statistics.median(starts):.3f} s (median of {len(starts)})\n")
    print(f"{options.rows:,} rows, {megabytes:.0f} MB, {SHAPES[options.shape]}:\n")
    headers = ["task", "seconds", "times parsing", "peak MB"]
    print(tabulate(table, headers, "github", floatfmt=("", ".2f", ".2f", ".0f")))


if __name__ == "__main__":
    main()
