"""What a script writes: it arrives as under `python`, and is kept and read."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from olympus_obs.runner import backlog, output, script_values
from olympus_obs.runs.rows import read_log
from tests.runner.records import MODEL, info_of, logged, output_of
from tests.support import ENVIRONMENT, python

OURS = ("-m", "olympus_obs", "run", "--dir", "run")


def test_values_are_logged_at_the_step_when_they_were_printed(run):
    status, out, err = run(
        MODEL + "print('val loss: 9.5')\n"
        "for n in (1, 2):\n"
        "    epoch(model, optimizer, loader())\n"
        "    print('Epoch', n, 'val loss:', 1 / n, file=sys.stderr)\n"
        "print('gap of 3 points')",
        "--scalar",
        r"gap=gap of (\S+)",
    )
    assert logged("script_val_loss") == [(0, 9.5), (13, 1), (26, 0.5)]
    assert (status, logged("script_gap")) == (0, [(26, 3)])
    lines = {"script_val_loss": "val loss: 9.5", "script_gap": "gap of 3 points"}
    assert info_of()["script_lines"] == lines and "script_gap" in err
    assert output_of().splitlines() == [
        out.splitlines()[0],
        "Epoch 1 val loss: 1.0",
        "Epoch 2 val loss: 0.5",
        "gap of 3 points",
    ]


def test_a_private_key_that_is_printed_line_by_line_is_not_kept(run):
    key = [
        "-----BEGIN PRIVATE KEY-----",
        "Zq7xMadeUp4Tests" * 4,
        "k2Q=",
        "-----END PRIVATE KEY-----",
    ]
    Path("key.pem").write_text("\n".join(key))
    run(MODEL + "fit(model, epochs=1)\nfor line in open('key.pem'):\n    print(line.strip())")
    assert output_of().splitlines()[-4:] == [key[0], "***", "***", key[-1]]


def test_values_are_logged_at_once_and_a_later_training_keeps_them(run):
    _, out, _ = run(
        MODEL + "print(*['acc 0.5'] * 3, sep='\\n')\n"
        "print(len(oo.read_log('run')), 'rows')\n"
        "fit(model, epochs=1)\n"
        "print('acc 1.0')"
    )
    assert (logged("script_acc"), output_of()) == ([(0, 0.5)] * 3 + [(13, 1)], out)
    assert "3 rows" in out and not Path("run/previous").exists()


def test_values_before_a_scripts_own_list_let_it_resume(run):
    script = MODEL + (
        "print('acc 0.5\\nacc 0.6')\n"
        "saver = oo.Checkpointer('run', {'model': model})\n"
        "obs = oo.ObserverList(oo.Logger('run'), saver)\n"
        "for epoch in obs.epochs(int(sys.argv[1])):\n"
        "    obs.publish(level=epoch)\n"
    )
    for epochs in "12":
        run(script, its=[epochs])
    assert [value for _, value in logged("level")] == [1, 2]


def test_with_no_training_a_step_begins_when_a_name_recurs(run):
    err = run("for n in 3, 1, 2:\n    print('loss:', n)\n    print('acc:', n / 4)")[2]
    assert logged("script_loss") == [(0, 3), (1, 1), (2, 2)]
    assert logged("script_acc") == [(0, 0.75), (1, 0.25), (2, 0.5)] and "trained" not in err


def test_output_that_waits_gives_the_same_record(run, monkeypatch):
    script = MODEL + (
        "for epoch in 1, 2:\n"
        "    for n, (x, y) in enumerate(list(loader()) * 3 if sys.argv[1:] else loader()):\n"
        "        optimizer.zero_grad()\n"
        "        cross_entropy(model(x), y).backward()\n"
        "        print('early loss:', n) if n == 11 else None\n"
        "        optimizer.step()\n"
        "        print('loss:', n)\n"
        "        print(len(oo.read_log('run')), file=open('rows', 'a'))\n"
        "sys.exit(1)"
    )

    def record(seconds, its):
        monkeypatch.setattr(backlog, "_MAX_SECONDS", seconds)
        Path("rows").write_text("")
        assert run(script, its=its)[1] == output_of()
        keys = ("kind", "global_step", "epoch", "script_loss", "script_early_loss")
        return [list(map(row.get, keys)) for row in read_log("run")], Path("rows").read_text()

    for its in ((), ("no epochs",)):
        at_once, late = record(0, its), record(1000, its)
        assert at_once[0] == late[0] and at_once[1] != late[1]


def test_values_have_their_own_steps_within_a_series_of_usual_steps(run, monkeypatch):
    monkeypatch.setattr(backlog, "_MAX_SECONDS", 1000)
    run(
        MODEL + "from olympus_obs.probes.stream import LOCAL\n"
        "for n, (x, y) in enumerate(loader(2400)):\n"
        "    print('early loss:', n)\n"
        "    update(optimizer, cross_entropy(model(x), y))\n"
        "    print('loss:', n + 1, 'held' * bool(LOCAL.stream.routine))\n"
    )
    assert logged("script_early_loss") == [(n, n) for n in range(300)]
    assert logged("script_loss") == [(n, n) for n in range(1, 301)]
    steps = [row["global_step"] for row in read_log("run")]
    assert steps == sorted(steps) and output_of().count("held") > 150


def test_bars_are_folded_and_each_value_counts_once(run):
    run(
        "from tqdm import trange\n"
        "for _ in trange(2, mininterval=0, desc='outer'):\n"
        "    for n in (bar := trange(3, mininterval=0, leave=False)):\n"
        "        bar.set_postfix(loss=n + 0.5)\n"
        "print('a\\rb\\r\\n\\x1b[1macc: 0.5\\x1b[0m', end='')"
    )
    assert [value for _, value in logged("script_loss")] == [0.5, 1.5, 2.5] * 2
    *bars, second, last = output_of().splitlines()
    assert (second, last, logged("script_acc")) == ("b", "acc: 0.5", [(5, 0.5)])
    assert all(line.startswith("outer") for line in bars if line.strip()) and "2/2" in bars[-1]


def test_limits_are_said_and_the_end_is_kept(run, monkeypatch):
    monkeypatch.setattr(output, "MAX_HEAD", 11_000)
    monkeypatch.setattr(output, "MAX_TAIL", 100)
    monkeypatch.setattr(script_values, "MAX_NAMES", 3)
    err = run("print('x' * 200_000)\nfor n in range(50):\n    print(f'loss_{n}: 0.5')")[2]
    first, note, *last = output_of().splitlines()
    assert first.startswith("x" * 10_000 + " [olympus-obs: cut") and last[-1] == "loss_49: 0.5"
    assert f"{50 - len(last)} lines are left out" in note
    assert len(info_of()["script_lines"]) == 3 and err.count("keeps 3 names") == 1


def test_secrets_are_masked_though_written_in_pieces(run):
    token = "hf_" + "aB3dE9xQ7z" * 3
    out = run(f"print({token[:9]!r}, {token[9:]!r}, ' loss: 0.5', sep='')")[1]
    assert (out, output_of()) == (f"{token} loss: 0.5\n", "*** loss: 0.5\n")
    assert info_of()["script_lines"] == {"script_loss": "*** loss: 0.5"}


@pytest.mark.parametrize("scalar", ["a=(", r"a=\d+", "a"])
def test_a_bad_scalar_is_refused(run, scalar):
    status, out, err = run("print('ran')", "--scalar", scalar)
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_bytes_keep_their_order_and_sigterm_leaves_a_whole_record(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "print('loss: 0.5', 'torch' in sys.modules)\n"
        "os.write(1, b'first\\n')\n"
        "sys.stdout.flush()\n"
        "sys.stdout.buffer.write(b'acc: 0.25\\n')\n"
        "print('torch' in sys.modules, end='', flush=True)\n"
        "print('lost', end='')\n"
        "os.kill(os.getpid(), 15)\n"
    )
    bare, ours = (python(*how, "train.py", cwd=tmp_path, check=False) for how in ((), OURS))
    assert (ours.stdout, ours.stderr, ours.returncode) == (bare.stdout, "", -signal.SIGTERM)
    folder = tmp_path / "run"
    assert output_of(folder) == "loss: 0.5 False\nacc: 0.25\nFalselost\n"
    assert (info_of(folder)["status"], logged("script_acc", folder)) == ("stopped", [(0, 0.25)])


def test_a_terminal_input_and_the_debugger_work_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "print(sys.stdout.isatty(), os.get_terminal_size(), sys.stdout is sys.__stdout__)\n"
        "answer = input()\n"
        "breakpoint()\n"
        "print('loss:', answer)\n"
    )

    def shown(*how):
        near, far = pty.openpty()
        termios.tcsetwinsize(far, (20, 61))
        modes = termios.tcgetattr(far)
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(far, termios.TCSANOW, modes)
        os.write(near, b"0.5\np answer * 2\nc\n")
        streams = {"stdin": far, "stdout": far, "stderr": subprocess.DEVNULL}
        command = [sys.executable, *how, "train.py"]
        subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, check=True, timeout=60, **streams)
        with open(near, "rb", 0) as terminal, open(far):
            return terminal.read(4096)

    bare = shown()
    assert shown(*OURS) == bare and b"columns=61" in bare and b"'0.50.5'" in bare
    assert logged("script_loss", Path(tmp_path, "run")) == [(0, 0.5)]


@pytest.mark.parametrize("start", ["", MODEL, MODEL + "fit(model, epochs=1)\n"])
def test_a_flood_that_waits_gives_the_same_record(run, monkeypatch, start):
    script = start + (
        "import olympus_obs as oo\n"
        "for n in range(90):\n"
        "    print('loss:', n if n != 50 else 'nan', '\\r' * (n % 7 == 0))\n"
        "print(len(oo.read_log('run')), file=open('rows', 'w'))\n"
    )
    script += "fit(model, epochs=1)" * bool(start)
    monkeypatch.setattr(backlog, "_FLOOD", 100)
    monkeypatch.setattr(backlog, "_MAX_ITEMS", 20)

    def record(seconds):
        monkeypatch.setattr(backlog, "_MAX_SECONDS", seconds)
        shutil.rmtree("run", ignore_errors=True)
        run(script)
        keys = ("kind", "global_step", "epoch", "script_loss")
        rows = [list(map(row.get, keys)) for row in read_log("run")]
        return (repr(rows), output_of()), int(Path("rows").read_text())

    at_once, late = record(0), record(1000)
    assert at_once[0] == late[0] and at_once[1] > late[1] and len(logged("script_loss")) == 90


def test_a_message_does_not_run_into_the_scripts_bar(run):
    script = "from tqdm import tqdm\nwith tqdm(total=2, file=sys.__stderr__):\n    fit(model)"
    status, _, err = run(MODEL + script, "--set", "lr=1")
    assert status == 2 and "0/2" in err and "\rolympus-obs: --set lr" in err


@pytest.mark.parametrize("loss", ["cross_entropy(model(x), y)", "model(x)"])
@pytest.mark.parametrize("summary", [True, False])
def test_a_name_that_training_and_an_evaluation_both_print_is_two_values(run, loss, summary):
    text = f"""from tqdm import tqdm
for epoch in range(3):
    for index, (x, y) in enumerate(bar := tqdm(loader(320))):
        update(optimizer, cross_entropy(model(x), y))
        bar.set_postfix(loss=40 * epoch + index + 1)
    with torch.no_grad():
        for index, (x, y) in enumerate(bar := tqdm(loader(16, seed=1))):
            {loss}
            bar.set_postfix(loss=-index, acc=index)
        print("loss: 0.5" * {summary})
"""
    run(MODEL + text)
    ends = (40, 80, 120)
    trained = [(step, step) for step in range(1, 121)]
    assert sorted(logged("script_loss")) == sorted(trained + [(end, 0.5) for end in ends] * summary)
    assert logged("script_evaluation_loss") == [(end, -1) for end in ends]
    assert logged("script_acc") == [(end, 1) for end in ends]


def test_a_name_that_a_held_out_split_or_the_best_epoch_repeats_is_another_value(run):
    run(
        "for n in (1, 2):\n"
        "    print(f'Train\\n  acc: 0.{n}5\\n-- Val --\\n  acc: 0.{n}\\n  f1: 0.5')\n"
        "print('Testing...\\n  acc: 0.35\\nBest epoch 1 with acc 0.15\\nBest f1: 0.5')"
    )
    found = {name: [value for _, value in logged(name)] for name in info_of()["script_lines"]}
    assert found == {
        "script_acc": [0.15, 0.25, 0.35],
        "script_val_acc": [0.1, 0.2],
        "script_f1": [0.5, 0.5],
        "script_best_acc": [0.15],
        "script_best_f1": [0.5],
    }
