"""What a step pays for metrics and for idle observers, beside the peers."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import contenders
import ignite.engine
import torch
import torch.nn.functional as F
import torcheval.metrics
import torchmetrics
from tabulate import tabulate
from timing import check_agreement, other_version, prepare, race, show

import olympus_obs as oo

sys.path.append(str(Path(__file__).parent.parent))
from tests.devices import queued_a_step


def operations(packages, steps=640):
    """Counted on `meta`, with batches of 256 so that the labels fill their stage."""
    rows = {
        "Loss and five Scalars": lambda p: [p.Scalar(key) for key in "abcde"],
        "Loss and Accuracy": lambda p: [p.Accuracy()],
        "With Precision, Recall and F1 too": lambda p: [
            *(p.Accuracy(), p.Precision(10), p.Recall(10), p.F1(10))
        ],
    }
    table = [
        [
            name,
            *(
                queued_a_step(p.ObserverList(p.Loss(), *make(p)), steps, 256)
                for p in packages.values()
            ),
        ]
        for name, make in rows.items()
    ]
    headers = ["Operations queued on a device a step", *packages]
    print(tabulate(table, headers, floatfmt=".1f"), end="\n\n", flush=True)


def scored_batches(rows, classes, steps, dtype=torch.float32, device="cpu"):
    """Batches whose `x` is a ready `(loss, scores)`, so that only the metrics take time."""
    batches = []
    for _ in range(min(4, steps)):
        y = torch.randint(classes, (rows,), device=device)
        scores = torch.randn(rows, classes, device=device)
        scores[torch.arange(0, rows, 2), y[::2]] += 9
        scores.requires_grad_()
        batches.append(((F.cross_entropy(scores, y), scores.to(dtype) * 1), y))
    return batches * (steps // len(batches))


def everyday(rows, classes, steps, dtype, rounds, release):
    batches = scored_batches(rows, classes, steps, dtype)
    entrants = {n: partial(c, lambda x, y: x, batches, classes) for n, c in contenders.ALL.items()}
    if release:
        entrants["the release, end_batch"] = partial(
            contenders.through_end_batch, lambda x, y: x, batches, classes, release
        )
    seconds, results = race(entrants, rounds)
    check_agreement(results)
    show(f"Loss + Accuracy + Speed, {rows}x{classes} {dtype}", seconds, steps)


def on_accelerator(device, rounds, steps=200):
    """Around matrix products that keep the device busy for 5 ms a step."""
    matrix, batches = (
        torch.randn(2048, 2048, device=device),
        scored_batches(256, 1000, steps, device=device),
    )

    def step(x, y):
        for _ in range(products):
            matrix @ matrix
        return x

    def bare():
        for batch in batches:
            step(*batch)
        torch.accelerator.synchronize()

    products = 4
    bare()
    began = time.perf_counter()
    bare()
    products = max(1, round(products * steps * 0.005 / (time.perf_counter() - began)))
    entrants = {name: partial(c, step, batches, 1000) for name, c in contenders.ALL.items()}
    seconds, results = race({"bare loop": lambda: bare} | entrants, rounds)
    check_agreement({name: results[name] for name in entrants})
    show(f"A step of about 5 ms on {device}", seconds, steps)


def idle(rounds, steps=20_000):
    batches = scored_batches(64, 10, steps)
    calls = []

    def observers():
        calls.clear()
        hook = lambda task, step, input, context: calls.append(step)  # noqa: E731
        return oo.ObserverList(
            *(oo.Callback(on_end_batch=hook).every(batch=100) for _ in range(10))
        )

    def through_end_batch(obs, with_batch):
        for step, batch in enumerate(batches, 1):
            obs.end_batch(step, batch) if with_batch else obs.end_batch(step)
        return [len(calls)]

    def through_wrappers(obs):
        for _ in obs.epochs(1):
            for _ in obs.batches(batches):
                pass
        return [len(calls)]

    def with_ignite():
        calls.clear()
        engine = ignite.engine.Engine(lambda engine, batch: None)
        for _ in range(10):
            event = ignite.engine.Events.ITERATION_COMPLETED(every=100)
            engine.add_event_handler(event, lambda engine: calls.append(engine))
        return lambda: engine.run(batches) and [len(calls)]

    entrants = {
        "olympus_obs, end_batch(step)": lambda: partial(through_end_batch, observers(), False),
        "olympus_obs, end_batch(step, batch)": lambda: partial(
            through_end_batch, observers(), True
        ),
        "olympus_obs, wrappers": lambda: partial(through_wrappers, observers()),
        "Ignite": with_ignite,
    }
    seconds, results = race(entrants, rounds)
    check_agreement(results)
    show("10 observers, each due every 100 steps", seconds, steps)


def ours(metrics, pairs):
    obs = oo.ObserverList(*metrics)
    for step, (scores, y) in enumerate(pairs):
        obs.end_batch(step, None, {"predictions": scores, "targets": y})
    return list(obs.value().values())


def theirs(metrics, pairs):
    for scores, y in pairs:
        for metric in metrics:
            metric.update(scores, y)
    results = [metric.compute() for metric in metrics]
    return [v.item() for r in results for v in (r.values() if isinstance(r, dict) else [r])]


def classification(rounds, steps=500):
    pairs = [(x[1].detach(), y) for x, y in scored_batches(256, 100, steps)]
    macro = {"num_classes": 100, "average": "macro"}

    def with_torchmetrics():
        options = {"task": "multiclass", "validate_args": False, **macro}
        kinds = torchmetrics.Precision, torchmetrics.Recall, torchmetrics.F1Score
        metrics = [torchmetrics.Accuracy(**options | {"average": "micro"})]
        metrics += [kind(**options) for kind in kinds]
        return [torchmetrics.MetricCollection(dict(zip("abcd", metrics, strict=True)))]

    def with_torcheval():
        library = torcheval.metrics
        kinds = library.MulticlassPrecision, library.MulticlassRecall, library.MulticlassF1Score
        return [library.MulticlassAccuracy(), *(kind(**macro) for kind in kinds)]

    entrants = {
        "olympus_obs": lambda: partial(
            ours, [oo.Accuracy(), oo.Precision(100), oo.Recall(100), oo.F1(100)], pairs
        ),
        "torchmetrics": lambda: partial(theirs, with_torchmetrics(), pairs),
        "torcheval": lambda: partial(theirs, with_torcheval(), pairs),
    }
    seconds, results = race(entrants, rounds)
    check_agreement(results)
    show("Accuracy + precision + recall + F1, 256x100", seconds, steps)


def auroc(rounds):
    y = torch.randint(2, (1_000_000,))
    pairs = list(zip((torch.randn(len(y)) + y).sigmoid().split(1000), y.split(1000), strict=True))
    entrants = {
        "olympus_obs": lambda: partial(ours, [oo.AUROC()], pairs),
        "torchmetrics": lambda: partial(
            theirs, [torchmetrics.AUROC("binary", validate_args=False)], pairs
        ),
        "torcheval": lambda: partial(theirs, [torcheval.metrics.BinaryAUROC()], pairs),
    }
    seconds, results = race(entrants, rounds)
    check_agreement(results)
    show("AUROC of 1,000,000 scores in batches of 1,000", seconds, unit=("ms", 1e3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("release", nargs="?", help="the folder of another version, to race too")
    args = parser.parse_args()
    prepare()
    if args.device != "cpu":
        return on_accelerator(args.device, args.rounds)
    release = args.release and other_version(args.release)
    operations({"olympus_obs": oo} | ({"the release": release} if release else {}))
    everyday(64, 10, 3000, torch.float32, args.rounds, release)
    everyday(256, 1000, 500, torch.float32, args.rounds, release)
    for dtype in (torch.float32, torch.bfloat16):
        everyday(512, 50257, 4, dtype, min(args.rounds, 5), release)
    idle(args.rounds)
    classification(args.rounds)
    auroc(args.rounds)


if __name__ == "__main__":
    main()
