import math
import shlex
import subprocess
from pathlib import Path

import optuna
import pytest

import olympus_obs as oo
from olympus_obs.runs.sweeps import read_sweep
from olympus_obs.sweep import display
from olympus_obs.sweep.folder import TrialRow
from olympus_obs.sweep.scores import Course
from olympus_obs.views.watch import LineView, Watcher


def study():
    backend = optuna.storages.journal.JournalFileBackend("s/optuna.log")
    return optuna.load_study(study_name="sweep", storage=optuna.storages.JournalStorage(backend))


def test_a_grid_ranks_by_the_best_value_and_is_a_trial_table(bench):
    bench.script("print('noise')\nfor value in 9, x + seed / 100, 8: log(loss=value)")
    out = bench.sweep("--vary x=3,1,2 --vary seed=0,1 --minimize loss --jobs 2").out
    assert bench.rows("best") == [3, 3.01, 1, 1.01, 2, 2.01]
    lines, result = out.split("\n\n", 1)
    assert sorted(line.split()[0] for line in lines.splitlines()) == [
        f"trial-{n}" for n in range(1, 7)
    ]
    assert [line.split()[0][-1] for line in result.splitlines()[2:8]] == list("345612")
    assert "olympus-obs run --set x=1 --set seed=0 train.py\n" in result
    assert "noise" not in out and "\x1b" not in out
    assert Path("s/trial-1/output.log").read_text() == "noise\n"
    assert oo.TrialTable("loss", directory="s").best["parameters"] == {"x": 1, "seed": 0}
    assert read_sweep(Path("s")).importances["x"] > 0.8


def test_values_are_never_given_to_a_shell_and_the_best_command_can_be_pasted(bench):
    values = ["$(touch x); 'b' `c`", "\x1bc'é\n\\z"]
    bench.script("log(loss=len(text))\nassert sys.argv[1:] == ['a b', f'--out={folder}/m']")
    options = f"--minimize loss --vary {shlex.quote('text=' + ','.join(values))}"
    out = bench.sweep(options, arguments=["a b", "--out={dir}/m"]).out
    assert [settings["text"] for _, settings in bench.starts()] == values
    assert "\x1b" not in out
    command = out.partition("To run it again: olympus-obs")[2].splitlines()[0]
    words = subprocess.check_output(["bash", "-c", rf"printf '%s\0'{command}"], text=True)
    expected = ["run", "--dir", "s-best", "--set", f"text={values[1]}", "train.py", "a b"]
    assert words.split("\0")[:-1] == [*expected, "--out=s-best/m"]


def test_secrets_reach_the_script_and_nothing_else(bench):
    bench.script(
        "assert sys.argv[2] == 'opensesame1' and api_key == 'swordfish1'\n"
        "os.remove('starts'); info['parameters'] = {}; log(loss=1); describe('running')\n"
        "if x == 2: sys.exit(f'refused {api_key} {sys.argv[2]}')"
    )
    options = "--vary api_key=swordfish1 --vary x=1,2 --minimize loss --prune"
    outcome = bench.sweep(options, arguments=["--password", "opensesame1"])
    assert bench.rows("status") == ["complete", "failed"]
    stored = "".join(path.read_text() for path in Path("s").rglob("*") if path.is_file())
    refusal = bench.refusal("--vary api_key=swordfish1,swordfish2")
    assert "secrets are not stored" in refusal
    everything = stored + outcome.out + outcome.err + refusal
    assert "swordfish" not in everything and "opensesame" not in everything


def test_each_running_trial_has_a_device_to_itself(bench, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    bench.script(
        "device = os.environ['CUDA_VISIBLE_DEVICES']; os.mkdir(device); log(device=int(device))\n"
        "open(f'began{x}', 'w').close()\nif x == 1: wait_for('began4')\nos.rmdir(device)"
    )
    bench.sweep("--vary x=1,2,3,4 --devices 5,7 --minimize device")
    assert bench.rows("best") == [5, 7, 7, 7]


def test_failed_and_diverged_trials_come_last_and_the_sweep_goes_on(bench):
    bench.script(
        "if x != 5: log(gain=float('nan') if x == 2 else -x)\n"
        "if x == 1: raise MemoryError('too wide')\nif x == 4: os.kill(os.getpid(), 9)\n"
        "if x == 6: os.killpg(0, 9)"
    )
    options = "--vary x=1,2,3,4,5,6 --maximize gain --prune"
    out = bench.sweep(options).out
    assert bench.rows("status") == ["failed", "complete", "complete", "failed", "failed", "failed"]
    assert [bench.info(n)["status"] for n in (1, 4, 6)] == ["failed"] * 3
    for said in ("MemoryError: too wide", "signal 9", "logged no gain", "Best: trial-3"):
        assert said in out
    assert [trial.value for trial in study().trials[1:3]] == [-math.inf, -3]
    bench.sweep(options)
    assert len(bench.starts()) == 6


def test_three_failures_stop_the_sweep_until_the_script_is_mended(bench):
    bench.script("log(loss=1 / 0)")
    options = "--vary x=0..1.0 --trials 4 --minimize loss"
    err = bench.sweep(options, status=1).err
    assert "Traceback" in err and err.endswith("ZeroDivisionError: division by zero\n")
    bench.script("log(loss=x)")
    bench.sweep(options)
    assert bench.starts()[:3] == bench.starts()[3:6] and len(bench.starts()) == 7
    assert [trial.value for trial in study().trials] == bench.rows("best")


def test_a_misspelt_name_can_be_corrected_in_the_same_folder(bench):
    bench.script("log(loss=lr, accuracy=1)")
    assert "NameError" in bench.sweep("--vary rl=1,2 --minimize loss", status=1).err
    (line,) = bench.sweep("--vary lr=1,2 --minimize los", status=2).err.splitlines()
    assert "no los. It has: loss, accuracy." in line
    bench.sweep("--vary lr=1,2 --minimize loss")
    assert [name for name, _ in bench.starts()[2:]] == ["trial-1", "trial-2"]
    assert bench.rows("best") == [1, 2]


def test_a_finished_grid_can_be_given_an_objective_and_nothing_else(bench):
    bench.script("log(loss=x * y)")
    bench.sweep("--vary x=1,2 --vary y=3,4")
    same = "--vary y=3,4 --vary x=1,2 --minimize loss"
    bench.sweep(same)
    assert bench.rows("best") == [3, 4, 6, 8]
    assert "search space (--vary x=1,2 --vary y=3,4)" in bench.refusal("--vary x=1,2 --vary y=3")
    assert "objective (--minimize loss)" in bench.refusal(same.replace("min", "max"))
    assert "other arguments" in bench.refusal(same, ["--epochs", "9"])
    bench.script("log(loss=0)")
    assert "edited" in bench.refusal(same)
    assert len(bench.starts()) == 4


@pytest.mark.parametrize("name", ["run.json", "trial-1", "trials", "sweep.json"])
def test_a_folder_with_other_results_is_refused(bench, name):
    bench.script("")
    Path("s").mkdir()
    Path("s", name).write_text("mine")
    assert name in bench.refusal("--vary x=1")
    assert Path("s", name).read_text() == "mine"


def test_a_search_that_goes_on_draws_what_an_unbroken_one_does(bench):
    bench.script("log(loss=abs(lr - 0.01) + width)")
    options = "--vary lr=1e-4..1:log --vary width=1..4 --vary kind=a,b --minimize loss --trials"
    bench.sweep(f"{options} 12")
    unbroken = bench.rows("parameters")
    assert len({each["lr"] for each in unbroken}) == 12
    assert {type(each["width"]) for each in unbroken} == {int}
    assert [trial.params for trial in study().trials] == unbroken
    Path("s").rename("unbroken")
    bench.sweep(f"{options} 3")
    with open("s/optuna.log", "a") as file:
        file.write('{"op_code":4,"wor')
    assert "--seed" in bench.refusal(f"{options} 12 --seed 1")
    bench.sweep(f"{options} 12")
    assert bench.rows("parameters") == unbroken and len(bench.starts()) == 24
    Path("s").rename("resumed")
    bench.sweep(f"{options} 1 --seed 1")
    assert bench.rows("parameters")[0] not in unbroken


def test_pruning_compares_epochs_and_ends_a_script_that_catches_the_signal(bench):
    bench.script(
        "import signal\nsignal.signal(15, lambda *_: (describe('complete'), os._exit(0)))\n"
        "for epoch in 1, 2, 3:\n"
        "    log(epoch, global_step=epoch * len(str(x)), loss=float(x) / epoch)\n"
        "    time.sleep({'90': 60, 'nan': 60, '1': 0.15}.get(str(x), 0))"
    )
    bench.sweep("--vary x=3,4,5,90,nan,1 --minimize loss --prune")
    assert bench.rows("status") == [*["complete"] * 3, "pruned", "pruned", "complete"]
    assert bench.info(4)["status"] == "pruned" and bench.rows("best")[3:5] == [90, None]
    assert [trial.state.name.lower() for trial in study().trials] == bench.rows("status")


def test_a_course_skips_noisy_steps_and_thins_out():
    def rows(kind, epoch, *values):
        return [{"kind": kind, "epoch": epoch, "loss": value} for value in values]

    log = rows("step", 1, 0) + rows("result", 1, 5, 6) + rows("step", 2, 0) + rows("epoch", 2, 4)
    assert Course("loss", "min").add(log) == [(1001, 5), (1002, 5), (2001, 4)]
    reports = Course("loss", "max").add(rows("step", 0, *range(1, 65537)))
    assert len(reports) == 32 + 16 * 11 and reports[-1] == (208, 65536)


def test_the_time_left_counts_what_running_trials_have_done():
    def row(status, duration):
        return TrialRow(1, {}, "", None, 0, status, duration=duration)

    assert display.seconds_left([row("running", 5)], 9, 1) is None
    rows = [row("complete", 30), row("pruned", 10), row("running", 15), row("running", 25)]
    assert display.seconds_left(rows, 8, 2) == (5 + 0 + 4 * 20) / 2
    assert display.seconds_left(rows, 4, 2) == 5


def test_watch_ends_with_the_last_trial(bench):
    bench.script("log(loss=x)")
    bench.sweep("--vary x=1,2")
    assert Watcher(Path("s"), LineView(None)).is_over
    Path("s/sweep.json").write_text(
        Path("s/sweep.json").read_text().replace('"trials": 2', '"trials": 3')
    )
    assert not Watcher(Path("s"), LineView(None)).is_over
