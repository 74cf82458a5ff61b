"""How fast `olympus-obs` starts and reads, beside plain JSON parsing, and how large its page gets.

    python benchmarks/reading.py [start] [log] [seeds] [pictures] [--repeats 3]

`log` reads one long log (--rows, --shape). `seeds` compares many runs (--runs, --rows-each).
`pictures` reports on a run with many pictures of noise, which no format compresses (--pictures).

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

from PIL import Image
from tabulate import tabulate

from olympus_obs.runs.info import write_info
from olympus_obs.runs.media import MEDIA_FOLDER, media_stem
from olympus_obs.runs.rows import ROWS_FILE, encode_row

COMMAND = [sys.executable, "-m", "olympus_obs"]
PARSE = """
import json, pathlib, sys
for info in pathlib.Path(sys.argv[1]).glob(sys.argv[2]):
    json.loads(info.read_text())
    with open(info.with_name("metrics.jsonl")) as file:
        for line in file:
            json.loads(line)
"""
SHAPES = {
    "steps": "1,000 step rows an epoch",
    "short epochs": "50 step rows an epoch",
    "epochs": "one step row an epoch",
    "diverged": "as steps, with a loss of NaN throughout",
}


def rows(count: int, shape: str) -> Iterator[dict[str, Any]]:
    noise = random.Random(0).random
    per_epoch = {"epochs": 1, "short epochs": 50}.get(shape, 1000)
    for step in range(1, math.ceil(count * per_epoch / (per_epoch + 2)) + 1):
        place = {"global_step": step, "epoch": (step - 1) // per_epoch + 1}
        loss = math.nan if shape == "diverged" else step**-0.2 + noise() / 10
        values = {"loss": loss, "accuracy": 1 - step**-0.2 * noise(), "lr": 0.001}
        timings = {"step_time": noise() / 10, "samples_per_second": 1000 + noise()}
        yield {"kind": "step", **place, **values, **timings}
        if step % per_epoch == 0:
            yield {"kind": "epoch", **place, **values, "epoch_time": noise()}
            yield {"kind": "result", **place, "validation_loss": loss + 0.1}


def write_run(directory: Path, count: int, shape: str, **parameters: object) -> str:
    directory.mkdir(parents=True)
    modes = {"loss": "min", "accuracy": "max", "validation_loss": "min"}
    write_info(directory, {"status": "complete", "parameters": parameters, "modes": modes})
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


def race(title: str, tasks: dict[str, list[str]], repeats: int) -> None:
    """The ratios are to the first task."""
    rounds = [list(map(measure, tasks.values())) for _ in range(repeats)]
    times = [min(seconds for seconds, _ in each) for each in zip(*rounds, strict=True)]
    peaks = [max(peak for _, peak in each) for each in zip(*rounds, strict=True)]
    table = zip(tasks, times, (seconds / times[0] for seconds in times), peaks, strict=True)
    headers = ["task", "seconds", "times parsing", "peak MB"]
    print(f"{title}:\n")
    print(tabulate(table, headers, "github", floatfmt=("", ".2f", ".2f", ".0f")), end="\n\n")


def start(folder: Path, options: argparse.Namespace) -> None:
    short = write_run(folder, 30, "epochs", lr=0.001)
    starts = [measure([*COMMAND, "show", short])[0] for _ in range(9)]
    print(f"show on a short run: {statistics.median(starts):.3f} s (median of {len(starts)})\n")


def log(folder: Path, options: argparse.Namespace) -> None:
    long = write_run(folder, options.rows, options.shape, lr=0.001)
    tasks = {
        "json.loads on each line": [sys.executable, "-c", PARSE, long, "run.json"],
        "show": [*COMMAND, "show", long],
        "plot": [*COMMAND, "plot", long],
        "plot --output curves.png": [*COMMAND, "plot", long, "-o", f"{long}/curves.png"],
    }
    megabytes = (folder / ROWS_FILE).stat().st_size / 1e6
    title = f"{options.rows:,} rows, {megabytes:.0f} MB, {SHAPES[options.shape]}"
    race(title, tasks, options.repeats)


def seeds(folder: Path, options: argparse.Namespace) -> None:
    for number in range(options.runs):
        run, (setting, seed) = folder / f"run{number}", divmod(number, 5)
        parameters = {"lr": 0.001 * (setting + 1), "seed": seed, "out_dir": str(run)}
        write_run(run, options.rows_each, "short epochs", **parameters)
    over = [*COMMAND, "compare", str(folder), "--over", "seed"]
    tasks = {
        "json.loads on each file and line": [
            sys.executable,
            "-c",
            PARSE,
            str(folder),
            "*/run.json",
        ],
        "compare --over seed": over,
        "compare --over seed --at-best": [*over, "--at-best", "validation_loss"],
    }
    race(f"{options.runs:,} runs of {options.rows_each:,} rows, 5 seeds", tasks, options.repeats)


def pictures(folder: Path, options: argparse.Namespace) -> None:
    run = write_run(folder, 1000, "short epochs")
    (folder / MEDIA_FOLDER).mkdir()
    noise = random.Random(0).randbytes
    with (folder / ROWS_FILE).open("a") as file:
        for number in range(1, options.pictures + 1):
            name, step = f"samples_{number % 10}", 1000 + number // 10
            path = media_stem(name, step, number) + ".png"
            Image.frombytes("RGB", (256, 256), noise(3 * 256**2)).save(folder / path)
            file.write(encode_row({"kind": "result", "global_step": step, "epoch": 20, name: path}))
    seconds, _ = measure([*COMMAND, "report", run, "-o", f"{run}/page.html"])
    stored = sum(path.stat().st_size for path in (folder / MEDIA_FOLDER).iterdir()) / 1e6
    page = (folder / "page.html").stat().st_size / 1e6
    print(f"report on {options.pictures:,} pictures of {stored:.0f} MB in all, under 10 names:")
    print(f"a page of {page:.1f} MB, in {seconds:.1f} s\n")


def main() -> None:
    parts = {part.__name__: part for part in (start, log, seeds, pictures)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--shape", choices=SHAPES, default="steps")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--rows-each", type=int, default=500)
    parser.add_argument("--pictures", type=int, default=1000)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"{', '.join(unknown)} is none of {', '.join(parts)}")
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch, name), options)


if __name__ == "__main__":
    main()
