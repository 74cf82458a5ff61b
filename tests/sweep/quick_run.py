"""Takes the place of `olympus-obs run` where a test needs many trials, and starts far faster.

The script finds its `--set` values as variables, and has `log(**values)` for a result row.
Each start is noted in `starts` in the working directory.
"""

import json
import os
import sys
import time

arguments, settings = sys.argv[4:], {}
folder = sys.argv[3]
while arguments[0] == "--set":
    name, _, text = arguments[1].partition("=")
    try:
        settings[name] = json.loads(text)
    except ValueError:
        settings[name] = text
    arguments = arguments[2:]
os.makedirs(folder, exist_ok=True)
rows = os.open(f"{folder}/metrics.jsonl", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
info = {"version": 2, "id": str(time.time()), "parameters": settings}


def describe(status):
    with open(f"{folder}/partial", "w") as file:
        json.dump(info | {"status": status}, file)
    os.replace(f"{folder}/partial", f"{folder}/run.json")


def log(epoch=0, global_step=0, **values):
    row = {"kind": "result", "epoch": epoch, "global_step": global_step, **values}
    os.write(rows, json.dumps(row).encode() + b"\n")


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


describe("running")
with open("starts", "a") as file:
    file.write(json.dumps([os.path.basename(folder), settings]) + "\n")
sys.argv = arguments
with open(arguments[0]) as file:
    exec(file.read(), globals() | settings)
describe("complete")
