"""What `olympus-obs sweep` costs, what pruning saves, and whether a kill loses a trial.

loop:  six trials of a script of about 5 s, against the same runs one after another.
flat:  the time of a trial at the end of 1,000, against that at their start.
kills: sweeps that get SIGKILL at a random moment, and are then run again to their end.
prune: docs/examples/fashion_mnist.py on a subset of its images, with and without --prune.
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import psutil

from olympus_obs.runs.rows import read_log
from olympus_obs.runs.trials import read_trials

PROGRAM = [sys.executable, "-m", "olympus_obs"]
FASHION = Path(__file__).resolve().parent.parent / "docs/examples/fashion_mnist.py"

TRAINS = """
import time
began = time.process_time()
import torch
seed = 0
torch.manual_seed(seed)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
x, y = torch.randn(256, 256), torch.randn(256, 1)
for step in range(10**9):
    if step >= 20 and time.process_time() > began + {seconds}:
        break
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
"""
PRINTS = """
import time
x = 0.0
with open("starts", "a") as file:
    file.write(f"{{float(x)}}\\n")
for epoch in range(3):
    time.sleep({pause})
    print(f"epoch {{epoch}} loss {{abs(x - 0.3) + 1 / (epoch + 1):.6f}}")
"""


def timed(*commands):
    began = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began


def sweep(folder, options, script="train.py", *arguments):
    return [*PROGRAM, "sweep", "--dir", folder, *options.split(), str(script), *arguments]


def rows_of(folder):
    return sorted(read_trials(Path(folder)), key=lambda row: row["uid"])


def loop(args):
    Path("train.py").write_text(TRAINS.format(seconds=args.seconds))
    os.environ["OMP_NUM_THREADS"] = "1"  # The script counts its seconds on one thread.
    seeds = [str(seed) for seed in range(args.trials or 6)]
    runs = [
        [*PROGRAM, "run", "--dir", f"loop/{s}", "--set", f"seed={s}", "train.py"] for s in seeds
    ]
    timed([sys.executable, "-c", "import torch._dynamo"])  # Fills the system's file cache.
    base = timed(*runs)
    print(f"{len(seeds)} runs, one after another: {base:.1f} s")
    grid = f"--vary seed={','.join(seeds)}"
    search = f"--vary seed=0..99 --trials {len(seeds)} --minimize loss"
    for name, options in {"grid": grid, "search": search, "--jobs 2": f"{grid} --jobs 2"}.items():
        seconds = timed(sweep(name.replace("-", ""), options))
        print(f"{name:>9}: {seconds:.1f} s, {seconds / base:.3f} times the loop")


def flat(args):
    Path("train.py").write_text(PRINTS.format(pause=0))
    count = args.trials or 1000
    space = f"x={','.join(map(str, range(count)))}" if args.grid else f"x=0..1.0 --trials {count}"
    seconds = timed(sweep("flat", f"--vary {space} --minimize script_loss --jobs 2"))
    began, tenth = sorted(row["began"] for row in rows_of("flat")), count // 10
    early, late = ((began[end] - began[end - tenth]) / tenth for end in (tenth, count - 1))
    print(f"{count:,} trials of a script that only prints, two at a time: {seconds:.0f} s")
    print(
        f"a trial: {early * 1e3:.0f} ms at first, {late * 1e3:.0f} ms at last, {late / early:.2f}x"
    )


def kills(args):
    """A trial counts as finished once its own run.json says so, whatever the sweep knew of it."""
    rng, totals = random.Random(args.seed), Counter()
    kinds = ["--vary x=0.1,0.2,0.3,0.4,0.5,0.6", "--vary x=0..1.0 --trials 6 --prune"]
    for round_ in range(args.rounds):
        options = kinds[round_ % len(kinds)] + " --minimize script_loss --jobs 2"
        os.mkdir(folder := f"round{round_}")
        with chdir(folder):
            Path("train.py").write_text(PRINTS.format(pause=0.1))
            Path("starts").touch()
            with subprocess.Popen(sweep("s", options), stdout=subprocess.DEVNULL) as process:
                started = rng.randrange(7)
                while process.poll() is None and Path("starts").read_text().count("\n") < started:
                    time.sleep(0.02)
                time.sleep(rng.uniform(0, 0.5))
                totals["killed before their end"] += process.poll() is None
                process.kill()
            infos = [json.loads(path.read_text()) for path in Path("s").glob("trial-*/run.json")]
            done = [i["parameters"]["x"] for i in infos if i["status"] in ("complete", "pruned")]
            chosen = {row["uid"]: row["parameters"] for row in rows_of("s")}
            timed(sweep("s", options))
            rows, starts = rows_of("s"), Counter(map(float, Path("starts").read_text().split()))
            good = [r for r in rows if r["status"] in ("complete", "pruned") and r["best"]]
            here = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == os.getcwd()]
            totals.update(
                {
                    "trials finished before the kill": len(done),
                    "interrupted trials run again": sum(n > 1 for n in starts.values()),
                    "FAULT finished trials repeated": sum(starts[x] > 1 for x in done),
                    "FAULT trials lost": 6 - len(good),
                    "FAULT values changed": sum(
                        chosen.get(row["uid"], row["parameters"]) != row["parameters"]
                        for row in rows
                    ),
                    "FAULT processes left": len(here) - 1,
                }
            )
        print(f"round {round_ + 1}: {list(totals.values())}", file=sys.stderr)
    print(f"{args.rounds} sweeps of 6 trials")
    for name, count in totals.items():
        print(f"{count:4} {name.removeprefix('FAULT ')}")
    if any(count for name, count in totals.items() if name.startswith("FAULT")):
        sys.exit(1)


def prune(args):
    os.mkdir("data")
    for split, count in (("train", args.images), ("t10k", 1000)):
        for kind, header, size in (("images-idx3", 16, 28 * 28), ("labels-idx1", 8, 1)):
            with gzip.open(args.data / (name := f"{split}-{kind}-ubyte.gz")) as file:
                Path("data", name).write_bytes(gzip.compress(file.read(header + count * size), 1))
    count, epochs = args.trials or 12, 6
    print(f"{count} trials of {epochs} epochs on {args.images:,} images, validated on 1,000")
    options = f"--vary lr=1e-5..0.3:log --trials {count} --maximize validation_accuracy --jobs 2"
    for name, flag in (("whole", ""), ("pruned", "--prune")):
        arguments = ["data", "--run", "{dir}", "--epochs", str(epochs)]
        seconds = timed(sweep(name, f"{options} {flag}", FASHION, *arguments))
        rows = rows_of(name)
        # An epoch that was begun counts whole.
        run = sum(read_log(f"{name}/trial-{row['uid']}")[-1]["epoch"] for row in rows)
        statuses = dict(Counter(row["status"] for row in rows))
        best = max(row["best"] or 0 for row in rows)
        print(f"{name:>6}: {run} epochs, best accuracy {best:.4f}, {seconds:.0f} s, {statuses}")


def main():
    parts = {part.__name__: part for part in (loop, flat, kills, prune)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--trials", type=int, help="of loop, flat or prune")
    parser.add_argument(
        "--seconds", type=float, default=4.5, help="of loop's script, until it exits"
    )
    parser.add_argument("--grid", action="store_true", help="flat: a grid, and no search")
    parser.add_argument("--rounds", type=int, default=20, help="of kills")
    parser.add_argument("--seed", type=int, default=0, help="of the moments of kills")
    parser.add_argument("--images", type=int, default=3000, help="to train on, in prune")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    args = parser.parse_args()
    args.data = args.data.absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        parts[args.part](args)


if __name__ == "__main__":
    main()
