import os
import pty
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest

#: Trial 2 starts a child, and a grandchild that leaves the session and ignores SIGTERM.
HANGS = """
import signal
log(loss=x)
if folder.endswith("2") and not os.path.exists("ready"):
    if not os.fork():
        if not os.fork():
            os.setsid()
            signal.signal(15, signal.SIG_IGN)
            open("ready", "w").close()
        time.sleep(100)
    time.sleep(100)
"""


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, "--vary x=1,2,3"),
        (signal.SIGTERM, "--vary x=1,2,3"),
        (signal.SIGKILL, "--vary x=0..1.0 --trials 3 --minimize loss"),
    ],
)
def test_no_process_is_left_and_the_same_command_goes_on(bench, number, options):
    bench.script(HANGS)
    sweep = bench.start(options)
    bench.until(Path("ready").exists)
    assert len(bench.others_here()) == 5
    sweep.send_signal(number)
    out = sweep.communicate()[0]
    if number != signal.SIGKILL:
        assert sweep.returncode == 128 + number and "2 of 3 trials left" in out
        assert bench.others_here() == [] and bench.info(2)["status"] == "interrupted"
    bench.sweep(options)
    assert bench.others_here() == []
    first, second, again, third = bench.starts()
    assert second == again and (first[0], third[0]) == ("trial-1", "trial-3")
    assert bench.rows("status") == ["complete"] * 3


def test_a_trial_that_ends_as_the_sweep_is_killed_is_not_run_again(bench):
    bench.script("log(loss=x); describe('complete'); open('ready', 'w').close(); wait_for('go')")
    sweep = bench.start("--vary x=7 --maximize loss")
    bench.until(Path("ready").exists)
    sweep.kill()
    sweep.wait()
    Path("go").touch()
    bench.sweep("--vary x=7 --maximize loss")
    assert len(bench.starts()) == 1 and bench.rows("best") == [7]


def test_a_pruned_script_that_ignores_the_signal_is_killed(bench):
    bench.script(
        "import signal; signal.signal(15, signal.SIG_IGN)\n"
        "log(loss=x); time.sleep(100 * (x == 9)); log(loss=x)"
    )
    bench.sweep("--vary x=1,2,3,9 --minimize loss --prune")
    assert bench.rows("status")[3] == "pruned" and bench.others_here() == []


@pytest.mark.parametrize("options", ["--vary x=1,2,3,4,5,6", "--vary x=0..1.0 --trials 6"])
def test_sweeps_share_a_folder_and_take_over_from_one_that_dies(bench, options):
    bench.script("log(loss=x); wait_for('go')")
    sweeps = [bench.start(f"{options} --minimize loss") for _ in range(3)]
    bench.until(lambda: len(bench.starts()) == 3)
    sweeps[0].terminate()
    sweeps[0].wait()
    Path("go").touch()
    assert [sweep.wait() for sweep in sweeps] == [143, 0, 0]
    assert bench.rows("status") == ["complete"] * 6 and len(set(bench.rows("best"))) == 6
    assert len(bench.starts()) in (6, 7)


def test_a_terminal_gets_a_table_that_is_redrawn_within_its_size(bench, monkeypatch):
    bench.script("log(loss=x); x == 1 or wait_for('go')")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    reader, terminal = pty.openpty()
    sweep = bench.start("--vary x=1,2 --vary " + "y" * 60 + "=1", stdout=terminal)
    os.close(terminal)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, suppress(OSError):
        while data := screen.read(4096):
            shown += data
            if b" left" in shown:
                Path("go").touch()
    assert sweep.wait() == 0
    drawings = re.findall(r"\x1b\[\?7l(.*?)\x1b\[\?7h", shown.decode(), re.DOTALL)
    moves = re.findall(r"\x1b\[(\d+)A", shown.decode())
    assert [drawing.count("\n") for drawing in drawings[:-1]] == list(map(int, moves))
    assert any(re.search(r"running.*1 of 2 trials, about", each, re.DOTALL) for each in drawings)
    assert (
        max(len(line) for each in drawings for line in each.replace("\x1b[K", "").splitlines()) < 60
    )
