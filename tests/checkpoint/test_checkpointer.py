import errno
import math
import os
import random
import resource
import signal
import threading
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import olympus_obs as oo
from olympus_obs.runs import checkpoints
from tests.jobs import seed_all
from tests.metrics import built_ins


class Counter(torch.nn.Module):
    """Its one weight is the number of steps trained."""

    def __init__(self, size=1000):
        super().__init__()
        self.register_buffer("steps", torch.zeros(size))


def run(directory, steps, every=5, body=lambda obs, step: None, model=None, **options):
    model = model or Counter()
    checkpointer = oo.Checkpointer(directory, {"model": model}, **options)
    obs = oo.ObserverList(checkpointer.every(global_step=every))
    trained = []
    with obs:
        for step in obs.steps(steps):
            model.steps += 1
            trained.append(step)
            body(obs, step)
    return trained, checkpointer, model


def saved_steps(directory):
    paths = sorted(directory.glob("checkpoints/0*.pt"))
    return [int(torch.load(path)["objects"]["model"]["steps"][0]) for path in paths]


def publishing(scores):
    return lambda obs, step: step in scores and obs.publish(score=scores[step])


@contextmanager
def files_limited_to(size):
    """Writes past `size` fail in the kernel, as they do on a full disk."""
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_it_keeps_the_last_and_deletes_only_its_own(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    others = [tmp_path / "checkpoints" / name for name in ("mine.pt", "1.pt.partial")]
    for path in others:
        path.write_text("mine")
    run(tmp_path, 23, keep_last=3)
    assert saved_steps(tmp_path) == [15, 20, 23]
    assert [path.read_text() for path in others] == ["mine", "mine"]


def test_the_default_is_each_epoch_and_every_15_minutes(tmp_path, timer):
    model = Counter()
    obs = oo.ObserverList(oo.Checkpointer(tmp_path, {"model": model}, keep_last=9), timer=timer)
    for _ in obs.epochs(2):
        for _ in obs.batches(range(4)):
            timer.advance(300)
            model.steps += 1
    assert saved_steps(tmp_path) == [3, 4, 6, 8]


@pytest.mark.parametrize("background", [False, True])
def test_a_torn_save_raises_and_leaves_the_earlier_file(tmp_path, background):
    run(tmp_path, 10, 10, model=Counter(100_000))
    (earlier,) = (tmp_path / "checkpoints").iterdir()
    before = earlier.read_bytes()
    with files_limited_to(200_000) as limit, pytest.raises(OSError, match=r"step20\.pt") as caught:
        limit()
        run(tmp_path, 25, 10, model=Counter(100_000), keep_last=1, background=background)
    assert caught.value.errno == errno.EFBIG
    assert (list((tmp_path / "checkpoints").iterdir()), earlier.read_bytes()) == ([earlier], before)
    assert run(tmp_path, 12, model=Counter(100_000))[0] == [11, 12]


def test_a_background_save_holds_the_weights_of_its_step(tmp_path, monkeypatch):
    may_write, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *args: may_write.wait(30) and save(*args))

    def body(obs, step):
        if step == 9:
            assert saved_steps(tmp_path) == []
            may_write.set()

    run(tmp_path, 9, body=body, background=True)
    assert saved_steps(tmp_path) == [5, 9]


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def test_a_damaged_file_falls_back_and_all_damaged_is_an_error(tmp_path):
    newest = run(tmp_path, 10)[1].latest_path
    cut_in_half(newest)
    with pytest.warns(oo.ObserverWarning, match=f"{newest.name} is damaged"):
        assert run(tmp_path, 7)[0] == [6, 7]
    assert newest.with_name(newest.name + ".damaged").exists()
    for path in tmp_path.glob("checkpoints/*.pt"):
        cut_in_half(path)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Every checkpoint .* is damaged"):
            run(tmp_path, 9)


def test_any_flipped_bit_is_found(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = run(tmp_path, 1, model=Counter(20_000))[1].latest_path
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)
    whole = path.read_bytes()
    assert zipfile.ZipFile(path).testzip() is None
    for position in [*range(0, len(whole), 97), *range(len(whole) - 1200, len(whole))]:
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        path.write_bytes(flipped)
        with pytest.raises(checkpoints.Damaged):
            checkpoints.read_checkpoint(path)


def test_a_newer_format_is_refused_and_left(tmp_path):
    path = run(tmp_path, 10)[1].latest_path
    torch.save(torch.load(path) | {"version": 99}, path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="version 99"):
        run(tmp_path, 20)
    assert path.read_bytes() == before


def test_loading_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"version": 1, "objects": Trap()}, run(tmp_path, 1)[1].latest_path)
    with pytest.raises(ValueError, match="weights_only"):
        run(tmp_path, 2)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    run(tmp_path, 5)
    model = Counter(7)
    with pytest.raises(ValueError, match=r"does not fit 'model': steps is \(1000,\).*\(7,\)"):
        run(tmp_path, 9, model=model)
    assert (saved_steps(tmp_path), model.steps.sum()) == ([5], 0)


def test_all_built_ins_and_generators_load_with_weights_only(tmp_path):
    def draws(steps, seed, directory):
        seed_all(seed)
        own = torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)
        obs = oo.ObserverList(
            *(make() for make in (built_ins.CLASSIFYING | built_ins.WRAPPED).values()),
            *(oo.Speed(), oo.Memory(), oo.NaNGuard(), oo.TimeLimit(999), oo.Logger(directory)),
            *(oo.EarlyStopping("score", "max"), oo.TrialTable("score", "max")),
            oo.Checkpointer(directory, dict(zip("abc", own, strict=True))),
        )
        drawn = []
        for step in obs.steps(steps):
            drawn += [random.gauss(), np.random.randn(), torch.rand(1).item()]
            drawn += [torch.rand(1, generator=own[0]).item(), own[1].random(), own[2].random()]
            obs.record(**next(built_ins.batches(1)))
            obs.publish(score=np.float32(step))
        assert torch.load(obs["Checkpointer"].latest_path, weights_only=True)["version"] == 2
        return drawn

    assert draws(3, 0, tmp_path / "a") + draws(5, 1, tmp_path / "a") == draws(5, 0, tmp_path / "b")


def test_the_best_is_the_model_that_was_measured(tmp_path):
    scores = publishing({10: 0.6, 20: 0.9, 30: 0.7})
    _, checkpointer, model = run(tmp_path, 35, body=scores, monitor="score", mode="max")
    assert saved_steps(tmp_path) == [20, 30, 35]
    checkpointer.load_best()
    assert model.steps[0] == 20
    assert oo.Checkpointer(tmp_path, {}).best_path == checkpointer.best_path


def test_what_is_not_finite_is_never_the_best(tmp_path):
    scores = publishing(dict(enumerate([math.nan, 0.7, math.nan, 0.5, math.inf, -math.inf], 1)))
    options = {"monitor": "score", "mode": "min", "keep_best": 2, "keep_last": 1}
    for steps in range(1, 8):
        checkpointer = run(tmp_path, steps, 100, scores, **options)[1]
    assert (saved_steps(tmp_path), checkpointer.best_path.name[-8:]) == ([2, 4, 7], "step4.pt")


def test_load_best_without_one_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="monitor="):
        run(tmp_path, 1)[1].load_best()


def test_a_fresh_run_is_refused_or_keeps_the_old_files(tmp_path):
    run(tmp_path, 10)
    with pytest.raises(RuntimeError, match="start_or_resume"):
        oo.ObserverList(oo.Checkpointer(tmp_path, {})).start_train()
    assert run(tmp_path, 2, resume=False)[0] == [1, 2]
    assert (saved_steps(tmp_path), saved_steps(tmp_path / "previous/1")) == ([2], [5, 10])


@pytest.mark.parametrize("make", [oo.Logger, lambda path: oo.Checkpointer(path, {})])
def test_an_unwritable_folder_is_found_at_the_start(tmp_path, make):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file/run"):
        oo.ObserverList(make(tmp_path / "file/run")).start_train()


def test_what_cannot_be_saved_is_named(tmp_path):
    class Odd(Counter):
        def get_extra_state(self):
            return threading.Lock()

        def set_extra_state(self, state):
            pass

    def body(obs, step):
        assert len(caught) == 1

    reason = r"'model'.*lock.*weights_only"
    with (
        pytest.warns(oo.ObserverWarning, match=f"will fail.*{reason}") as caught,
        pytest.raises(TypeError, match=reason),
    ):
        run(tmp_path, 1, body=body, model=Odd())
    with pytest.raises(TypeError, match=r"'step', a int.*state_dict"):
        oo.Checkpointer(tmp_path, {"step": 3})
    with pytest.raises(ValueError, match="SIGNOPE"):
        oo.Checkpointer(tmp_path, {}, signals=["SIGNOPE"])


def test_an_exception_saves_nothing_and_gives_the_signals_back(tmp_path):
    def body(obs, step):
        assert signal.getsignal(signal.SIGTERM) is not before
        if step == 8:
            raise KeyboardInterrupt

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, 20, body=body)
    assert (saved_steps(tmp_path), signal.getsignal(signal.SIGTERM)) == ([5], before)


@pytest.mark.parametrize("where", ["step", "validation", "validation's workers"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_finishes_the_step_saves_once_and_exits(tmp_path, where, number):
    def validate(batch):
        if where != "step" and not handled:
            signal.raise_signal(number)
            if where == "validation's workers":
                raise RuntimeError("DataLoader worker is killed")
        return {"loss": model.steps[0]}

    def train():
        checkpointer = oo.Checkpointer(tmp_path, {"model": model}, signals=["SIGUSR1"])
        validation = oo.Validation([0], step=validate).every(global_step=7)
        obs = oo.ObserverList(checkpointer, validation, oo.Logger(tmp_path, 100))
        for step in obs.steps(9):
            if step == 7 and where == "step":
                signal.raise_signal(number)
                signal.raise_signal(number)
            model.steps += 1
            trained.append(step)

    handled, trained, model = [], [], Counter()
    before = signal.signal(number, lambda *_: handled.append(saved_steps(tmp_path)))
    try:
        with pytest.raises(SystemExit) as caught:
            train()
    finally:
        signal.signal(number, before)
    assert (caught.value.code, handled, trained[-1]) == (128 + number, [[7]], 7)
    assert [path.name[:6] for path in tmp_path.glob("checkpoints/*")] == ["000001"]
    train()
    assert trained == list(range(1, 10))
    assert [row["validation_loss"] for row in oo.read_log(tmp_path)] == [7, 9]


def test_a_score_from_the_top_of_an_epoch_keeps_the_weights_that_it_measured(tmp_path):
    model = Counter()
    checkpointer = oo.Checkpointer(tmp_path, {"model": model}, monitor="score", mode="min")
    obs = oo.ObserverList(checkpointer)
    for epoch in obs.epochs(3):
        obs.publish(score=abs(epoch - 2))
        for _ in obs.batches(range(4)):
            model.steps += 1
    checkpointer.load_best()
    assert model.steps[0] == 4


def test_the_best_is_found_although_the_newest_is_damaged(tmp_path):
    _, old, _ = run(tmp_path, 15, body=publishing({5: 1, 10: 2}), monitor="score", mode="min")
    old.latest_path.write_bytes(b"")
    assert oo.Checkpointer(tmp_path, {}).best_path == old.best_path is not None


def test_ending_the_run_after_a_nan_saves_nothing(tmp_path):
    obs = oo.ObserverList(oo.NaNGuard(), oo.Checkpointer(tmp_path, {}))
    with pytest.raises(FloatingPointError):
        obs.end_batch(1, None, {"loss": math.nan})
    with pytest.raises(FloatingPointError):
        obs.end_train()
    assert obs["Checkpointer"].latest_path is None


@pytest.mark.parametrize("make", [oo.Logger, lambda path: oo.Checkpointer(path, {})])
def test_a_list_whose_folder_was_taken_over_writes_no_more(tmp_path, make):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    old, new = (oo.ObserverList(make(tmp_path)) for _ in range(2))
    old.start_train()
    new.start_train()
    before = files()
    with pytest.raises(RuntimeError, match="taken over"), old:
        old.end_epoch(1)
    assert files() == before
    new.end_train()
