"""`olympus-obs run`, against `python` on the same script."""

import contextlib
import re
import signal
import sys

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import olympus_obs as oo
from olympus_obs.cli.main import main
from tests.runner.records import MODEL, info_of, logged
from tests.support import ROOT, python

TRAINING = """
import argparse, os, random, signal, sys
torch_came_first = "torch" in sys.modules
parser = argparse.ArgumentParser()
for name in ("--end", "--dir", "--hf-token", "--tokenizer"):
    parser.add_argument(name)
args = parser.parse_args()
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

torch.manual_seed(0)
random.seed(0)
data = [(torch.randn(4), index % 3) for index in range(50)]
model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(data, 4, shuffle=True, num_workers=1)
os.chdir("/")
for epoch in range(2):
    for step, (x, y) in enumerate(loader):
        cross_entropy(model(x), y).backward()
        if (epoch, step) == (1, 6):
            print(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
        optimizer.step()
print(model[1].weight.tolist(), torch.rand(1), random.random(), torch_came_first, flush=True)
if args.end == "error":
    cross_entropy(model(x), y + 5)
os.kill(os.getpid(), getattr(signal, args.end))
"""

PLAIN = """
import atexit, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(lambda: print(sys.modules["__main__"].atexit.__name__))
print(sys.argv, sys.path[0], __name__, __spec__, sorted(globals()), "torch" in sys.modules)
print(sys.stdout.encoding)
"""


def run_apart(folder, text, *args, ours=("--dir", "run")):
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code/train.py").write_bytes(text.encode())
    command = ("-m", "olympus_obs", "run", *ours) if ours is not None else ()
    return python(*command, "code/train.py", *args, cwd=folder, check=False)


@pytest.fixture
def run_here(run):
    """Returns what was printed."""
    return lambda text, *ours: run(MODEL + text, *ours)[1:]


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "sys.exit(3)",
        "sys.exit('why')",
        "raise OSError(2, 'gone', 'file')",
        "x = (",
        "signal.raise_signal(signal.SIGINT)",
    ],
)
def test_a_script_that_never_trains_runs_as_under_python(tmp_path, ending):
    text = "\ufeff" + (PLAIN + ending).replace("\n", "\r\n")
    args = ("-h", "--no-health", "--", "--dir", "x")
    bare, ours = run_apart(tmp_path, text, *args, ours=None), run_apart(tmp_path, text, *args)
    assert (ours.stdout, ours.returncode) == (bare.stdout, bare.returncode)
    assert ours.stderr == bare.stderr if ending else "saw no training" in ours.stderr
    assert not (tmp_path / "run").exists()


def test_a_script_is_logged_and_judged_and_fails_as_under_python(tmp_path):
    args = ("--end", "error", "--dir", "its", "--hf-token", "s3cret", "--tokenizer", "bpe")
    bare, ours = (
        run_apart(tmp_path, TRAINING, *args, ours=None),
        run_apart(tmp_path, TRAINING, *args, ours=()),
    )
    assert (ours.stdout, ours.returncode) == (bare.stdout, 1)
    assert ours.stderr.endswith(bare.stderr) and "IndexError" in bare.stderr
    assert "olympus-obs: gradients-not-cleared: Step 3 (train.py, line" in ours.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert re.fullmatch(r"train-\d{8}-\d{6}", folder.name)
    info, rows = info_of(folder), oo.read_log(folder)
    assert info["parameters"] == {
        "end": "error",
        "dir": "its",
        "hf_token": "***",
        "tokenizer": "bpe",
    }
    assert (info["status"], info["findings"][0]["code"]) == ("failed", "gradients-not-cleared")
    kinds = [("step", 10), ("epoch", 13), ("step", 20), ("epoch", 26), ("step", 26)]
    assert [(row["kind"], row["global_step"]) for row in rows] == kinds
    assert {"loss", "accuracy", "lr", "step_time", "data_time", "peak_memory_bytes"} <= set(rows[0])
    assert rows[2]["gradient_norm"] == pytest.approx(float(bare.stdout.split()[0]))


def test_sigterm_ends_it_and_leaves_a_whole_record(tmp_path):
    (tmp_path / "more.json").write_text('{"observers": [{"type": "Answer"}]}')
    answer = """import olympus_obs as oo
@oo.register
class Answer(oo.Observer):
    def value(self):
        return {"answer": 42}
"""
    text = TRAINING.replace("import torch\n", f"import torch\n{answer}")
    ours = ("--no-health", "--dir", "run", "--config", "more.json")
    done = run_apart(tmp_path, text, "--end", "SIGTERM", ours=ours)
    assert done.returncode == -signal.SIGTERM and "gradients-not-cleared" not in done.stderr
    assert done.stdout.endswith("False\n")  # The configuration has not imported torch.
    folder = tmp_path / "run"
    assert (info_of(folder)["status"], logged("answer", folder)[2]) == ("stopped", (20, 42))
    assert main(["show", str(folder)]) == 0


def test_sigterm_within_a_series_of_usual_steps_counts_them(tmp_path, capsys):
    text = """import signal, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(77):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(torch.randn(4, 2)), torch.ones(4, 2)).backward()
    optimizer.step()
print("loss: 0.5")
signal.raise_signal(signal.SIGTERM)
"""
    assert run_apart(tmp_path, text, ours=("--dir", "run")).returncode == -signal.SIGTERM
    assert info_of(tmp_path / "run")["global_step"] == 77
    main(["show", str(tmp_path / "run")])  # No row has counted the last 7 steps' samples.
    assert "77 steps in " in capsys.readouterr().out


def test_strict_fails_after_a_script_with_a_finding(run):
    text = MODEL + "fit(network(nn.Dropout()).train({}))\nprint('done')\nsys.exit()"
    assert run(text.format(False), "--strict")[:2] == (3, "done\n")
    assert run(text.format(True), "--strict")[:2] == (0, "done\n")


def test_an_unknown_observer_is_refused_before_the_first_step(run, tmp_path):
    (tmp_path / "more.json").write_text('{"observers": [{"type": "Los"}]}')
    status, out, err = run(MODEL + "fit(model)\nprint('done')", "--config", "more.json")
    assert (status, out, err.count("\n")) == (2, "", 1) and "no type 'Los'" in err


@pytest.mark.parametrize("folder", ["run", "elsewhere"])
def test_a_script_with_its_own_logger_is_read_from_its_own_values(run, folder):
    status, _, err = run(
        f"{MODEL}LR = 1\n"
        f"logger = oo.Logger({folder!r}, 1, console=True)\n"
        "obs = oo.ObserverList(oo.Loss(), logger, parameters={'seed': 2})\n"
        "for step in obs.steps(2):\n"
        "    model(torch.ones(1, model[0].in_features)).sum().backward()\n"
        "    obs.record(loss=0.5)\n"
        "print('test acc: 0.75')",
        *("--set", "LR=3"),
    )
    assert (status, logged("loss"), logged("loss", folder)) == (0, *[[(1, 0.5), (2, 0.5)]] * 2), err
    info = info_of()
    assert (info["parameters"], info["status"]) == ({"LR": 3, "seed": 2}, "complete")
    assert (list(info["script_lines"]), logged("script_test_acc")) == (
        ["script_test_acc"],
        [(2, 0.75)],
    )


@pytest.mark.parametrize(
    ("ending", "status"),
    [("KeyboardInterrupt", "stopped"), ("SystemExit", "complete"), ("SystemExit(1)", "failed")],
)
def test_the_folder_says_how_the_script_ended(run_here, tmp_path, ending, status):
    backward = sys.modules["torch.autograd"].backward
    with contextlib.suppress(KeyboardInterrupt):
        run_here(f"fit(model, epochs=1)\nraise {ending}")
    assert (info_of()["status"], logged("loss")[-1][0]) == (status, 13)
    assert sys.modules["torch.autograd"].backward is backward


OWN_LIST = """
obs = oo.ObserverList(oo.Loss(), oo.Validation(loader(9), loss_fn=cross_entropy), task=model)
for _ in obs.epochs(2):
    for x, y in obs.batches(loader()):
        obs.record(loss=update(optimizer, cross_entropy(model(x), y)))
print(obs.value()["loss"])
"""


def test_a_script_with_its_own_list_and_a_configuration(run_here, tmp_path):
    (tmp_path / "more.yaml").write_text("observers: [{type: Accuracy, top_k: 3}]")
    out, err = run_here(OWN_LIST, "--config", "more.yaml")
    *_, last = (row for row in oo.read_log("run") if row["kind"] == "epoch")
    assert (last["loss"], last["top3_accuracy"]) == (pytest.approx(float(out)), 1)
    assert info_of(tmp_path / "run")["status"] == "complete" and "validation" not in err


def test_the_last_updates_get_a_row_without_an_earlier_norm(run_here):
    out, _ = run_here("print(*epoch(model, optimizer, [dataset().tensors] * 13)[10:])")
    first, last = oo.read_log("run")
    mean = pytest.approx(sum(map(float, out.split())) / 3)
    assert (last["kind"], last["global_step"], last["loss"]) == ("step", 13, mean)
    assert "gradient_norm" in first and "gradient_norm" not in last


def test_an_epochs_row_has_the_norm_of_its_last_update(run_here):
    out, _ = run_here(
        "fit(model, epochs=1)\n"
        "print(torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item())"
    )
    assert oo.read_log("run")[-1]["gradient_norm"] == pytest.approx(float(out))


def test_an_epochs_row_repeats_no_value_of_an_earlier_phase(run_here):
    out, _ = run_here(
        "other = network()\n"
        "later = sgd(other)\n"
        "epoch(model, optimizer, loader(96))\n"
        "print(sum(epoch(other, later, loader(96), lambda scores, y: scores.mean())) / 12)"
    )
    first, second = (row for row in oo.read_log("run") if row["kind"] == "epoch")
    assert first["loss_0"] > 0 and second["loss_1"] == pytest.approx(float(out))
    assert (second.get("loss_0"), second.get("accuracy")) == (None, None)


def test_the_report_and_the_folder_know_the_best_evaluation(run_here, tmp_path):
    out, err = run_here(
        "for optimizer.param_groups[0]['lr'] in (0.1, 50):\n"
        "    epoch(model, optimizer, loader())\n"
        "    print(*evaluate(model, loader(8, seed=1)))"
    )
    best, last = map(float, out.split())
    shown = re.search(r"^loss .* (\S+) +validation, epoch 1, step 13$", err, re.MULTILINE)
    assert float(shown[1]) == pytest.approx(best, abs=1e-3) and best < last
    better = {"loss": "min", "accuracy": "max"}
    modes = better | {f"validation_{name}": mode for name, mode in better.items()}
    assert info_of(tmp_path / "run")["modes"] == modes


def test_ranks_that_the_script_starts_itself_are_not_waited_for(run_here):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        _, err = run_here("fit(model, epochs=1)")
    finally:
        dist.destroy_process_group()
    assert "values are rank 0's alone" in err and logged("shard_loss")[-1][0] == 13
    assert logged("shard_accuracy") and not logged("loss") and not logged("accuracy")


def test_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch, torch.distributed as dist, torch.nn.functional as F
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer, total = torch.optim.SGD(model.parameters(), 0.01), torch.zeros(())
for step in range(10):
    optimizer.zero_grad()
    (loss := F.mse_loss(model(torch.ones(2, 1)), torch.full((2, 1), 5.0 * rank))).backward()
    optimizer.step()
    total += loss.detach() / 20
dist.all_reduce(total)
dist.destroy_process_group()
if rank == 0 and torch.set_grad_enabled(False):
    print(total.item(), F.mse_loss(torch.ones(1), torch.zeros(1)).item())
""")
    launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    ours = ("--nproc-per-node=2", "-m", "olympus_obs", "run", "train.py")
    done = python(*launch, *ours, cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    step, result = oo.read_log(folder)
    assert [step["loss"], result["evaluation_loss"]] == pytest.approx(
        list(map(float, done.stdout.split()))
    )
    assert (info_of(folder)["status"], done.stderr.count("saw no epochs")) == ("complete", 1)


def test_the_readme_shows_what_the_example_prints(command, tmp_path):
    _, out, err = command("run", ROOT / "docs/examples/plain.py")
    finding = re.search(r"training-in-eval-mode: .*", err)[0]
    assert finding in " ".join((ROOT / "README.md").read_text().split())
    (folder,) = (tmp_path / "runs").iterdir()
    ours = [f"{value:.4f}" for _, value in logged("validation_loss", folder)]
    assert ours == re.findall(r"loss (\S+)", out)


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ([], "needs a script"),
        (["missing.py"], "missing.py: No such file"),
        (["."], "directory"),
        (["--bad", "train.py"], "--bad"),
        (["--dir", "train.py/run", "train.py"], "Cannot write"),
        (["--dir", "s3://bucket/run", "train.py"], "local folder"),
        (["--config", "missing.yaml", "train.py"], "missing.yaml"),
        (["--config", "wrong.json", "train.py"], "EarlyStopping cannot work"),
        (["--strict", "--no-health", "train.py"], "--strict needs"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, monkeypatch, capsys, args, says):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "train.py").write_text("print('ran')")
    (tmp_path / "wrong.json").write_text('{"observers": [{"type": "EarlyStopping"}]}')
    try:
        status = main(["run", *args])
    except SystemExit as error:
        status = error.code
    out, err = capsys.readouterr()
    assert (status, out, err.count("\n")) == (2, "", 1) and says in err


def test_a_script_that_sends_its_errors_to_its_output_gets_nothing_of_ours_there(run_here):
    out, err = run_here("sys.stderr = sys.stdout\nfit(network(nn.Dropout()).eval())")
    assert out == "" and "olympus-obs: training-in-eval-mode" in err and "complete" in err


def test_a_sharded_model_gets_a_loss_and_no_gradient_norm(run_here):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        out, err = run_here(
            "from torch.distributed.fsdp import fully_shard\ndel optimizer\n"
            "print(sum(fit(fully_shard(model), epochs=1)[0][:10]) / 10)"
        )
    finally:
        dist.destroy_process_group()
    row = oo.read_log("run")[0]
    assert row["loss"] == pytest.approx(float(out)) and "gradient_norm" not in row
    assert "no gradient_norm, since the model is sharded" in err


def test_a_warning_that_python_shows_once_is_shown_once(tmp_path):
    text = """import torch, warnings
model, key = torch.nn.Linear(2, 2), "a word that masking looks into"
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    warnings.warn("mine")
    optimizer.zero_grad()
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
"""
    assert run_apart(tmp_path, text, ours=("--dir", "run")).stderr.count("UserWarning: mine") == 1


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_the_watch_on_the_folder_is_no_frame_for_the_compiler(run):
    text = """from torch._dynamo.convert_frame import input_codes
@torch.compile(backend="eager")
def audited(x):
    sys.audit("an event", x)
    return x + 1
audited(torch.ones(1))
print(*(code().co_name for code in input_codes.seen if code()))
"""
    compiled = run(MODEL + text)[1].split()
    assert "audited" in compiled and "audit_hook" not in compiled
