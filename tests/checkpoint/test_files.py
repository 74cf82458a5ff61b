"""Checkpoints as people use them: small ones, exports, a named file, and those that stay."""

import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import olympus_obs as oo
from olympus_obs.runs import checkpoints
from tests.checkpoint.test_checkpointer import Counter, cut_in_half, publishing, run, saved_steps
from tests.jobs import Killed


def lists(state):
    return {key: tensor.tolist() for key, tensor in state.items()}


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class Adapted(nn.Module):
    """A large frozen base with tied ends, and a small part that trains."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(2000, 32), nn.Linear(32, 2000, bias=False)
        self.head.weight = self.embed.weight
        self.requires_grad_(False)
        self.norm, self.adapter = nn.BatchNorm1d(32), nn.Linear(32, 32)

    def forward(self, x):
        return self.head(self.adapter(self.norm(self.embed(x))))


BASE_BYTES = 2000 * 32 * 4


def tune(directory, steps, model, body=lambda obs, step: None, more=(), **options):
    optimizer = torch.optim.Adam(model.parameters())
    checkpointer = oo.Checkpointer(directory, {"model": model, "optimizer": optimizer}, **options)
    with oo.ObserverList(checkpointer.every(global_step=2), *more) as obs:
        for step in obs.steps(steps):
            optimizer.zero_grad()
            loss = model(torch.randint(2000, (4,))).square().mean()
            loss.backward()
            optimizer.step()
            obs.record(loss=loss)
            body(obs, step)
    return checkpointer


@pytest.mark.parametrize("background", [False, True])
def test_trainable_only_is_small_and_resumes_exactly(tmp_path, background):
    options = {"trainable_only": True, "background": background}
    tune(tmp_path / "a", 3, Adapted(), **options)
    path = tune(tmp_path / "a", 6, resumed := Adapted(), **options).latest_path
    tune(tmp_path / "b", 6, whole := Adapted())
    assert lists(resumed.state_dict()) == lists(whole.state_dict())
    assert path.stat().st_size < BASE_BYTES / 4
    saved = torch.load(path)["objects"]["model"]
    assert set(whole.state_dict()) - set(saved) == {"embed.weight", "head.weight"}


def test_another_base_is_refused_before_anything_is_touched(tmp_path):
    tune(tmp_path, 2, Adapted(), trainable_only=True)
    model, before = Adapted(seed=1), files(tmp_path)
    with pytest.raises(ValueError, match=r"left out embed\.weight of 'model', which has other"):
        tune(tmp_path, 4, model)
    assert (lists(model.state_dict()), files(tmp_path)) == (lists(Adapted(1).state_dict()), before)


def test_a_frozen_parameter_that_the_loop_moves_is_saved(tmp_path):
    def train(directory, steps):
        model = Adapted()
        shrink = lambda obs, step: step == 1 and model.embed.weight.data.mul_(0.5)  # noqa: E731
        tune(tmp_path / directory, steps, model, shrink, trainable_only=True)
        return lists(model.state_dict())

    train("a", 2), train("a", 3)
    assert train("a", 4) == train("b", 4)


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize(("suffix", "load"), [(".safetensors", load_file), (".pt", torch.load)])
def test_an_export_is_whole(tmp_path, suffix, load, trainable_only):
    def body(obs, step):
        states[step] = lists(model.state_dict())
        obs.publish(score=abs(step - 2))

    model, states = Adapted(), {}
    options = {"monitor": "score", "mode": "min", "trainable_only": trainable_only}
    checkpointer = tune(tmp_path, 3, model, body, **options)
    later = oo.Checkpointer(tmp_path, {"model": Adapted()})
    for source, best, step in ((checkpointer, False, 3), (later, True, 2)):
        plain = Adapted(seed=1)
        plain.load_state_dict(load(source.export(tmp_path / f"new/weights{suffix}", best=best)))
        assert lists(plain.state_dict()) == states[step]


def test_what_cannot_be_exported_says_why(tmp_path):
    target = tmp_path / "out.safetensors"
    with pytest.raises(FileNotFoundError, match="no checkpoint yet"):
        oo.Checkpointer(tmp_path, {}).export(target)
    checkpointer = tune(tmp_path, 1, Adapted(), trainable_only=True)
    with pytest.raises(ValueError, match=r"no object 'net'.*'model', 'optimizer'"):
        checkpointer.export(target, "net")
    with pytest.raises(TypeError, match=r"only tensors.*\.pt"):
        checkpointer.export(target, "optimizer")
    with pytest.raises(ValueError, match="must come from the model"):
        oo.Checkpointer(tmp_path, {}).export(target)
    assert not target.exists()


@pytest.mark.parametrize("background", [False, True])
def test_tied_weights_are_stored_once(tmp_path, background):
    tune(tmp_path, 3, Adapted(), background=background)
    sizes = [path.stat().st_size for path in tmp_path.glob("checkpoints/*")]
    assert [BASE_BYTES < size < 1.3 * BASE_BYTES for size in sizes] == [True, True]


def test_a_compiled_submodule_loads_into_the_plain_model_and_back(tmp_path):
    def compiled():
        model = Adapted()
        model.norm = torch.compile(model.norm, backend="eager")
        return model

    with torch.compiler.set_stance("force_eager"):
        for steps, model in ((2, compiled()), (4, Adapted()), (6, compiled())):
            path = tune(tmp_path / "a", steps, model).latest_path
    tune(tmp_path / "b", 6, whole := Adapted())
    assert lists(torch.load(path)["objects"]["model"]) == lists(whole.state_dict())


def written(directory):
    """How many checkpoints were ever written."""
    return checkpoints.entries_in(directory / "checkpoints")[-1].serial


def test_a_best_and_a_last_save_are_one_write(tmp_path):
    run(tmp_path / "steps", 10, body=publishing({5: 2, 10: 1}), monitor="score", mode="min")
    model = Counter()
    obs = oo.ObserverList(
        *(oo.Loss(), oo.Speed(), oo.Logger(tmp_path / "epochs")),
        oo.Validation([0], step=lambda batch: {"loss": -model.steps[0]}),
        oo.Checkpointer(tmp_path / "epochs", {"model": model}, monitor="validation_loss"),
    )
    for _ in obs.epochs(2):
        for _ in obs.batches(range(3)):
            model.steps += 1
            obs.record(loss=1)
    assert (written(tmp_path / "steps"), written(tmp_path / "epochs")) == (2, 2)
    assert obs["Checkpointer"].best_path == obs["Checkpointer"].latest_path


def test_what_changes_after_the_last_save_is_saved_at_the_end(tmp_path):
    model = Counter()
    obs = oo.ObserverList(oo.Checkpointer(tmp_path, {"model": model}))
    obs.end_epoch(1)
    model.steps.data += 7
    obs.end_train()
    assert saved_steps(tmp_path) == [7]


def test_keep_every_keeps_for_good(tmp_path):
    run(tmp_path, 20, keep_last=1, keep_every=10)
    run(tmp_path, 37, keep_last=1, keep_every=10)
    assert saved_steps(tmp_path) == [10, 20, 30, 37]
    run(tmp_path, 50, keep_last=1, keep_every=15)
    run(tmp_path, 62, keep_last=1)
    assert saved_steps(tmp_path) == [10, 20, 30, 45, 62]


def test_a_save_does_not_list_the_folder(tmp_path, monkeypatch):
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda *args: listings.append(1) or glob(*args))
    counts = []
    for steps in (2, 12):
        listings.clear()
        run(tmp_path / str(steps), steps, every=1, keep_last=10**6)
        counts.append(len(listings))
    assert counts[0] == counts[1]
    assert saved_steps(tmp_path / "12") == list(range(1, 13))


def test_a_forgotten_best_keeps_its_file(tmp_path):
    def body(obs, step):
        if step == 3:
            obs["Checkpointer"].forget_scores()
        obs.publish(score=step)

    options = {"monitor": "score", "mode": "min", "keep_last": 1}
    run(tmp_path, 4, body=body, **options)
    best = run(tmp_path, 6, body=body, **options)[1].best_path
    assert (saved_steps(tmp_path), best.name[-8:]) == ([1, 3, 6], "step3.pt")


# Weights that are not finite


def spoiling(model, key, at):
    def body(obs, step):
        if step == at:
            model.state_dict()[key][0] = math.inf

    return body


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("key", ["adapter.bias", "norm.running_var"])
def test_weights_that_are_not_finite_displace_nothing(tmp_path, key, background):
    model, options = Adapted(), {"keep_last": 1, "background": background}
    with pytest.warns(oo.ObserverWarning, match="of 'model' is not finite at step 4") as caught:
        checkpointer = tune(tmp_path / "a", 8, model, spoiling(model, key, 4), **options)
    assert (len(caught), checkpointer.latest_path.name[-8:]) == (1, "step2.pt")
    assert len(list(tmp_path.glob("a/checkpoints/*"))) == 2
    with pytest.warns(oo.ObserverWarning, match=r"not finite.*step2\.pt, the last finite"):
        tune(tmp_path / "a", 6, resumed := Adapted(), **options)
    tune(tmp_path / "b", 6, whole := Adapted())
    assert lists(resumed.state_dict()) == lists(whole.state_dict())
    assert len(list(tmp_path.glob("a/checkpoints/*"))) == 1


def test_an_infinite_gradient_with_a_finite_loss_makes_the_guard_raise(tmp_path):
    def body(obs, step):
        if step == 3:
            model.adapter.bias.register_hook(lambda gradient: gradient * math.inf)

    model = Adapted()
    with pytest.raises(FloatingPointError, match=r"adapter\.bias of 'model'.*step 4"):
        tune(tmp_path, 8, model, body, [oo.NaNGuard()], keep_last=1)
    assert [path.name[-8:] for path in tmp_path.glob("checkpoints/*")] == ["step2.pt"]


def test_a_run_that_was_never_finite_starts_afresh(tmp_path):
    model = Adapted()
    with pytest.warns(oo.ObserverWarning, match="not finite"):
        path = tune(tmp_path, 2, model, spoiling(model, "adapter.bias", 1)).latest_path
    with pytest.warns(oo.ObserverWarning, match="starts afresh"):
        tune(tmp_path, 1, Adapted())
    assert (tmp_path / "previous/1/checkpoints" / path.name).exists()


def test_masks_and_large_halves_are_no_fault(tmp_path):
    model = Adapted()
    model.transitions = nn.Parameter(torch.tensor([0, -math.inf]))
    model.large = nn.Parameter(torch.zeros(9, dtype=torch.float16))
    model.register_buffer("mask", torch.zeros(3))

    def body(obs, step):
        model.mask[0] = -math.inf
        model.large.data.fill_(60_000)

    assert tune(tmp_path, 2, model, body, [oo.NaNGuard()]).latest_path.name.endswith("step2.pt")


# resume=path


def killed_at(at):
    def body(obs, step):
        if step == at:
            raise Killed

    return body


def file_of(directory, step):
    (path,) = directory.glob(f"checkpoints/*step{step}.pt")
    return path


def test_a_branch_leaves_the_other_run_alone_and_survives_a_kill(tmp_path):
    other, own = tmp_path / "other", tmp_path / "own"
    options = {"monitor": "score", "mode": "min", "strict": False}
    run(other, 15, body=publishing({5: 1}), **options)
    run(own, 20)
    before, source = files(other), file_of(other, 10)
    for kill_at in (12, 17):
        with pytest.raises(Killed):
            run(own, 30, body=killed_at(kill_at), resume=str(source), **options)
    assert run(own, 16, resume=source, **options)[0] == [16]
    assert files(other) == before
    shutil.rmtree(other)
    trained, checkpointer, _ = run(own, 17, resume=source, **options)
    assert (trained, checkpointer.best_path) == ([17], file_of(own, 5))
    assert saved_steps(own / "previous/1") == [15, 20]


def test_a_branch_has_a_log_of_its_own_and_the_best_is_announced(tmp_path):
    def logged(name, steps, **options):
        more, options = [oo.Loss(), oo.Logger(tmp_path / name, 1)], options | {"monitor": "loss"}
        return tune(tmp_path / name, steps, Adapted(), more=more, **options)

    logged("other", 4)
    logged("own", 2)
    before = files(tmp_path / "other")
    for steps in (5, 6):
        checkpointer = logged("own", steps, resume=file_of(tmp_path / "other", 4))
    assert [row["global_step"] for row in oo.read_log(tmp_path / "own")] == [5, 6]
    assert files(tmp_path / "other") == before
    announced = checkpointer.observers.run.annotations["best_checkpoint"]
    assert Path(announced) == checkpointer.best_path


def test_going_back_to_an_own_file(tmp_path):
    run(tmp_path, 15, keep_last=3)
    source = file_of(tmp_path, 5)
    assert run(tmp_path, 11, resume=source)[0] == list(range(6, 12))
    assert (saved_steps(tmp_path), saved_steps(tmp_path / "previous/1")) == ([10, 11], [10, 15])
    assert run(tmp_path, 12)[0] + run(tmp_path, 13, resume=source)[0] == [12, 13]


def test_another_file_at_the_same_path_is_another_start(tmp_path):
    run(tmp_path / "other", 10)
    for step in (5, 10):
        shutil.copy(file_of(tmp_path / "other", step), tmp_path / "start.pt")
        assert run(tmp_path / "own", 12, resume=tmp_path / "start.pt")[0][0] == step + 1


def test_a_folder_stands_for_its_newest(tmp_path):
    run(tmp_path / "other", 10)
    trained, checkpointer, _ = run(tmp_path / "own", 10, resume=tmp_path / "other")
    assert (trained, checkpointer.latest_path) == ([], file_of(tmp_path / "own", 10))
    assert run(tmp_path / "own", 11, resume=tmp_path / "own")[0] == [11]


def test_a_bad_path_raises_before_anything_is_touched(tmp_path):
    own = tmp_path / "own"
    run(own, 5)
    run(tmp_path / "small", 5, model=Counter(7))
    cut_in_half(Path(shutil.copy(file_of(own, 5), tmp_path / "cut.pt")))
    torch.save(Counter().state_dict(), tmp_path / "weights.pt")
    before = files(own)
    for path, error, reason in (
        (tmp_path / "missing.pt", FileNotFoundError, "does not exist"),
        (tmp_path, FileNotFoundError, "no whole checkpoint"),
        (tmp_path / "cut.pt", ValueError, "damaged"),
        (tmp_path / "weights.pt", ValueError, "did not write it"),
        (file_of(tmp_path / "small", 5), ValueError, "does not fit 'model'"),
    ):
        with pytest.raises(error, match=reason):
            run(own, 9, model=(model := Counter()), resume=path)
        assert (files(own), model.steps.sum()) == (before, 0)


@pytest.mark.parametrize("option", ["resume", "strict", "background", "trainable_only"])
def test_text_for_a_flag_is_refused(tmp_path, option):
    with pytest.raises((TypeError, ValueError), match=f"{option} must be True.*'auto'"):
        oo.Checkpointer(tmp_path, {}, **{option: "auto"})


# Interrupts and options


@pytest.mark.parametrize("write", [1, 2, 5, 12, 20])
def test_ctrl_c_in_a_save_is_a_keyboard_interrupt(tmp_path, monkeypatch, write):
    class Interrupted:
        def __init__(self, file):
            self.file, self.flush, self.writes = file, file.flush, 0

        def write(self, data):
            self.writes += 1
            if self.writes == write:
                os.kill(os.getpid(), signal.SIGINT)
            return self.file.write(data)

    run(tmp_path, 5)
    before, save = files(tmp_path), torch.save
    monkeypatch.setattr(torch, "save", lambda state, file: save(state, Interrupted(file)))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, 10)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    "option",
    [
        *({"keep_every": 0}, {"keep_every": "10"}, {"keep_last": None}, {"on_change": True}),
        *({"trainable_only": "yes"}, {"signals": None}, {"monitor": ["loss"]}),
        *({"resume": "s3://bucket/run.pt"}, {"signals": True}),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(tmp_path, option):
    with pytest.raises((TypeError, ValueError), match=f"Checkpointer: {next(iter(option))} must"):
        oo.Checkpointer(tmp_path, {}, **option)


def test_a_url_as_the_directory_is_told_of_out_dir():
    with pytest.raises(ValueError, match=r"Checkpointer: directory must be a local.*out_dir"):
        oo.Checkpointer("s3://b/run", {})
