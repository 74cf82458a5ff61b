"""Run folders as a Logger leaves them, written without torch."""

import math
import random

from olympus_obs.runs.info import write_info
from olympus_obs.runs.rows import ROWS_FILE, encode_row

MODES = {"loss": "min", "accuracy": "max", "validation_loss": "min", "validation_accuracy": "max"}
HOSTILE = [
    "<script>alert(1)</script>",
    "\x1b[31mred\x1b]0;title\x07",
    "=SUM(A1:A9)",
    "$\\broken{$ & 100%",
    "_a|b *c* [d](e)",
    "[2cm]\n\u202eturned",
]


def row(kind, global_step, epoch=0, **values):
    return {"kind": kind, "global_step": global_step, "epoch": epoch, **values}


def append(directory, rows):
    with (directory / ROWS_FILE).open("a", newline="") as file:
        file.writelines(map(encode_row, rows))


def describe(directory, **changes):
    info = {
        "id": "0f",
        "name": directory.name,
        "parameters": {},
        "start_time": "2025-03-01T10:00:00+00:00",
        "status": "complete",
        "stop_reason": None,
        "seconds": 75.0,
        "modes": MODES,
        "uid": None,
    }
    write_info(directory, info | changes)


def write_run(directory, rows, **info):
    directory.mkdir(parents=True, exist_ok=True)
    describe(directory, **info)
    (directory / ROWS_FILE).write_bytes(b"")
    append(directory, rows)
    return directory


def training(validation_losses, steps=5, lr=0.1):
    """An epoch for each validation loss, with `steps` step rows in it."""
    noise = random.Random(lr)
    for epoch, validation_loss in enumerate(validation_losses, 1):
        end = epoch * steps * 10
        for step in range(end - steps * 10 + 10, end + 1, 10):
            loss = math.exp(-step / steps / 10) + noise.random() / 10
            timing = {"step_time": 0.02 + noise.random() / 500, "eta": 30.0}
            yield row("step", step, epoch, loss=loss, accuracy=1 - loss / 2, lr=lr, **timing)
        yield row(
            "epoch", end, epoch, loss=1 / epoch, accuracy=1 - 0.5 / epoch, lr=lr, epoch_time=25.0
        )
        yield row(
            "result",
            end,
            epoch,
            validation_loss=validation_loss,
            validation_accuracy=1 - validation_loss / 2,
            validation_confusion_matrix=[[epoch, 1], [2, 7]],
        )


def write_pair(root):
    """`root/a` is best in its second epoch; `root/b` ends better but is never as good."""
    for name, lr, losses in (("a", 0.1, [0.9, 0.4, 0.8]), ("b", 0.00003, [0.7, 0.6, 0.5])):
        parameters = {"optimizer": {"name": "sgd", "lr": lr}, "seed": 7}
        write_run(root / name, training(losses, lr=lr), parameters=parameters)
    return root


def write_hostile(root):
    """A run for each hostile text, which is its name, a parameter, a key and a value."""
    for number, text in enumerate(HOSTILE):
        rows = [row("epoch", e * 10, e, **{text: -1.5 * e, "note": text}) for e in (1, 2)]
        parameters = {text: text, "number": -number}
        write_run(
            root / str(number) / text.replace("/", ""),
            rows,
            name=text,
            parameters=parameters,
            stop_reason=text,
        )
    return root
