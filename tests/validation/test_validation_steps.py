"""What Validation and Evaluate see of a step, a loss and a batch, and their options."""

import contextlib
import copy
import dataclasses
import gc
import itertools
import random
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo
from olympus_obs.validation.batches import moved
from tests import jobs

RANDOM = torch.Generator().manual_seed(0)
X, Y = torch.randn(11, 4, generator=RANDOM), torch.arange(11) % 3
LOADER = DataLoader(TensorDataset(X, Y), 4)


def validated(loader, *metrics, task=None, **options):
    obs = oo.ObserverList(oo.Validation(loader, *metrics, **options), task=task)
    obs.end_epoch(1)
    return {name.removeprefix("validation_"): value for name, value in obs.value().items()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))

    def forward(self, x):
        return self.layers(x)

    def predict(self, x):
        return F.dropout(self.layers(x), training=self.training)


def state_of(model):
    buffers = [buffer.tolist() for buffer in model.buffers()]
    return buffers, [module.training for module in model.modules()]


def eval_loss(model, x=X, y=Y):
    return pytest.approx(F.cross_entropy(copy.deepcopy(model).eval()(x), y).item())


def installed():
    hooks = dict(torch_modules._global_forward_pre_hooks)
    return nn.Module.train, hooks, torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize(
    "call",
    [Net.__call__, Net.predict, lambda model, x: model.eval()(x)],
    ids=["call", "method", "eval"],
)
def test_a_steps_modules_run_in_eval_mode_and_are_left_as_they_were(call):
    model = Net()
    model.layers[0].eval()
    before = state_of(model), installed()
    values = validated(LOADER, step=lambda b: {"loss": F.cross_entropy(call(model, b[0]), b[1])})
    assert values == {"loss": eval_loss(model)}
    assert (state_of(model), installed()) == before


def test_a_module_that_only_a_later_batch_runs_is_seen_too():
    heads = [nn.Dropout(1.0), nn.Dropout(1.0)]
    assert validated([0, 1], step=lambda i: {"loss": heads[i](torch.ones(()))}) == {"loss": 1}


@pytest.mark.parametrize("named", [True, False])
def test_a_step_that_calls_train_is_obeyed(named):
    def step(batch):
        model.layers[1:].train()
        model(batch[0])
        modes.append([module.training for module in model.layers])
        return {"loss": 1}

    model, modes = Net(), []
    model.layers[2].eval()
    before = state_of(model)
    validated(LOADER, step=step, model=[nn.Identity(), model] if named else None)
    assert modes == [[False, True, True]] * 3
    assert state_of(model) == before


class Detector(Net):
    def forward(self, x, y):
        scores = self.layers[:2](x)
        return {"box": F.cross_entropy(scores, y)} if self.training else [scores]


@pytest.mark.parametrize("named", [True, False])
def test_a_model_with_losses_only_in_train_mode_runs_so_and_warns_once(named):
    def step(batch):
        return {"loss": sum(model(batch["x"], batch.pop("boxes")).values())}

    model = Detector()
    before = state_of(model), installed()
    loader = DataLoader([{"x": x, "boxes": y} for x, y in zip(X, Y, strict=True)], 11)
    obs = oo.ObserverList(oo.Validation(loader, step=step), task=model if named else None)
    with pytest.warns(oo.ObserverWarning, match="Detector in eval mode") as caught:
        obs.end_epoch(1)
        obs.end_epoch(2)
    assert (state_of(model), installed(), len(caught)) == (*before, 1)
    assert obs.value()["validation_loss"] == pytest.approx(model(X, Y)["box"].item())


def test_a_step_that_fails_in_either_mode_raises_and_leaves_nothing_behind():
    model = Net()
    before = state_of(model), installed()
    with pytest.raises(ZeroDivisionError):
        validated([{"labels": Y[None]}], step=lambda batch: [model(X), 1 / 0])
    assert (state_of(model), installed()) == before


def test_nothing_keeps_the_model_once_the_list_is_dropped():
    def run():
        model = Net()
        step = oo.Validation(LOADER, step=lambda b: {"predictions": model(b[0])}, name="step")
        evaluate = oo.Evaluate(lambda: {"sum": model(X).sum()})
        plain = oo.Validation(LOADER, loss_fn=SUM, model=model)
        oo.ObserverList(step, evaluate, plain).end_epoch(1)
        return weakref.ref(model)

    run()  # The first call imports parts of torch, which leaves frames in cycles.
    gc.disable()
    try:
        assert run()() is None
    finally:
        gc.enable()


def test_large_predictions_are_freed_before_the_next_batch():
    def step(_):
        assert not any(earlier() is not None for earlier in made)
        made.append(weakref.ref(logits := torch.zeros(()).expand(2**12, 2**12)))
        return {"loss": 1, "predictions": logits}

    made = []
    assert validated(range(2), oo.Loss(), step=step) == {"loss": 1}


def test_another_threads_modules_are_left_alone():
    def step(batch):
        (thread := threading.Thread(target=lambda: sums.append(other(X).sum().item()))).start()
        thread.join()
        return {"loss": 1}

    other, sums = nn.Dropout(1.0), []
    validated([0], step=step)
    assert sums == [0]


@pytest.mark.filterwarnings("error:Using `torch.compile")
@pytest.mark.parametrize("whole", [True, False], ids=["module", "function"])
def test_watching_makes_nothing_compile_again(whole):
    def step(batch):
        return {"loss": F.cross_entropy(compiled(batch[0]), batch[1])}

    model, graphs, counts = Net(), [], []
    compiled = torch.compile(
        model if whole else lambda x: model(x),
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
    )
    validation = oo.Validation([(X, Y)] * 2, step=step)
    obs = oo.ObserverList(validation, oo.Evaluate(lambda: step((X, Y))))
    for _ in obs.epochs(3):
        compiled(X)
        counts.append(len(graphs))
    assert counts == [1, 2, 2]  # One graph for training, and one for validation.
    assert obs.value() == {"validation_loss": eval_loss(model), "loss": eval_loss(model)}


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (F.cross_entropy, Y),
        (partial(F.cross_entropy, ignore_index=0), Y),
        (partial(F.cross_entropy, weight=torch.tensor([1.0, 5.0, 0.5, 1.0])), Y),
        (F.cross_entropy, X.flip(0).softmax(1)),
        (F.mse_loss, X.flip(0)),
        (F.multi_margin_loss, Y),
    ],
)
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_loss_inside_a_lambda_counts_as_over_all_samples(loss, targets, reduction):
    def loss_fn(predictions, targets):
        calls.append(len(targets))
        return loss(predictions, targets, reduction=reduction)

    calls, loader = [], DataLoader(TensorDataset(X, targets), 4)
    values = validated(loader, loss_fn=loss_fn, model=nn.Identity())
    assert (values["loss"], calls) == (pytest.approx(loss(X, targets).item()), [4, 4, 3])


SUM = nn.CrossEntropyLoss(reduction="sum")


@pytest.mark.parametrize(
    "loss_fn",
    [
        SUM,
        lambda p, t: SUM(p, t).item(),
        lambda p, t: SUM(p, t) / len(t),
        lambda p, t: SUM(p, t).div_(len(t)),
        lambda p, t: SUM(p, t).__itruediv__(len(t)),
    ],
)
@pytest.mark.parametrize("within", [None, torch.inference_mode])
def test_a_sum_is_divided_exactly_once(loss_fn, within):
    values = validated(LOADER, loss_fn=loss_fn, model=nn.Identity(), within=within)
    assert values["loss"] == eval_loss(nn.Identity())


def test_the_default_accuracy_leaves_out_what_a_lambda_does():
    loader = [(torch.eye(3)[[1, 2, 1, 1]], torch.tensor([1, 2, 0, 0]))] * 2
    values = validated(
        loader, loss_fn=lambda p, t: F.cross_entropy(p, t, ignore_index=0), model=nn.Identity()
    )
    assert values["accuracy"] == 1


def test_half_precision_reaches_the_loss_as_float32_unless_it_refuses():
    logits, targets = (3 * torch.randn(64, 500, generator=RANDOM)).bfloat16(), torch.arange(64)
    values = validated([(logits, targets)], loss_fn=F.cross_entropy, model=nn.Identity())
    assert values["loss"] == pytest.approx(F.cross_entropy(logits.double(), targets).item())
    head = nn.Linear(500, 64).bfloat16()
    values = validated(
        [(logits, targets)] * 2, loss_fn=lambda p, t: F.cross_entropy(head(p), t), model=lambda x: x
    )
    assert values["loss"] == F.cross_entropy(head(logits), targets).item()


def test_half_precision_in_a_dataclass_reaches_the_loss_as_float32():
    output = dataclasses.make_dataclass("Output", ["heads"], frozen=True)([X.bfloat16()])
    values = validated(
        [(X, Y)], loss_fn=lambda p, t: F.cross_entropy(p.heads[0], t), model=lambda x: output
    )
    assert values == {"loss": eval_loss(nn.Identity(), X.bfloat16().float())}
    assert output.heads[0].dtype is torch.bfloat16


def test_a_loss_fn_after_a_step_gets_the_targets_of_a_dict():
    loader = [{"x": x, "label": y} for x, y in LOADER]
    values = validated(loader, loss_fn=F.cross_entropy, step=lambda b: {"predictions": b["x"]})
    assert values["loss"] == eval_loss(nn.Identity())


class Leaky(nn.Module):
    def forward(self, x, labels=None):
        return x if labels is None else F.one_hot(labels, 4).float()


def test_a_model_that_returns_no_loss_predicts_without_the_labels():
    values = validated([{"x": X, "labels": Y}], model=Leaky())
    assert values == {"accuracy": pytest.approx((X.argmax(1) == Y).float().mean().item())}
    with pytest.warns(oo.ObserverWarning, match="without 'labels', since with them it raised"):
        assert validated([{"x": X, "labels": Y.int()}], model=Leaky()) == values


class EitherOr(nn.Module):
    def __init__(self, with_labels):
        super().__init__()
        self.with_labels = with_labels

    def forward(self, x, labels=None):
        return x if labels is None else self.with_labels(F.cross_entropy(x, labels), x)


@pytest.mark.parametrize(
    "with_labels",
    [
        lambda loss, x: loss,
        lambda loss, x: (x, loss),
        lambda loss, x: {"loss": loss},
        lambda loss, x: {"loss": loss, "logits": x},
    ],
)
@pytest.mark.parametrize("loss_fn", [None, F.cross_entropy])
def test_a_model_whose_output_changes_with_labels_gives_both_values(with_labels, loss_fn):
    loader = [{"x": x, "labels": y} for x, y in LOADER]
    values = validated(loader, oo.Accuracy(), model=EitherOr(with_labels), loss_fn=loss_fn)
    accuracy = (X.argmax(1) == Y).sum().item() / 11
    assert values == {"loss": eval_loss(nn.Identity()), "accuracy": accuracy}


def test_max_batches_ends_an_endless_loader_and_loads_no_more():
    stream = itertools.count()
    assert validated(stream, step=lambda n: {"loss": n}, max_batches=3) == {"loss": 1}
    assert next(stream) == 3


def test_describe():
    assert oo.Validation(LOADER).describe() == {"batches": 3, "samples": 11, "max_batches": None}
    endless = oo.Validation(itertools.count(), max_batches=2)
    assert endless.describe() == {"batches": None, "samples": None, "max_batches": 2}


def test_at_start_runs_before_a_fresh_run_only(tmp_path):
    def step(batch):
        seen.append(obs.clock.global_step)
        return {"loss": 1}

    seen = []
    for steps in (2, 4):
        validation = oo.Validation([0], step=step, at_start=True).every(global_step=2)
        obs = oo.ObserverList(validation, oo.Logger(tmp_path), oo.Checkpointer(tmp_path, {}))
        for _ in obs.steps(steps):
            pass
    rows = [row["global_step"] for row in oo.read_log(tmp_path) if "validation_loss" in row]
    assert seen == sorted(set(rows)) == [0, 2, 4]


def test_within_swaps_weights_for_each_pass():
    @contextlib.contextmanager
    def zeroed():
        own = model.weight.clone()
        model.weight.zero_()
        yield
        model.weight.copy_(own)

    model = nn.Linear(4, 3, bias=False)
    before = model.weight.tolist()
    values = validated(LOADER, loss_fn=F.cross_entropy, model=model, within=zeroed)
    assert values["loss"] == pytest.approx(torch.tensor(3.0).log().item())
    assert model.weight.tolist() == before


class Graphs:
    def __init__(self):
        self.x = X

    def to(self, device):
        self.x = self.x.to(device)
        return self


def test_what_has_a_method_to_moves_itself_and_keeps_its_type():
    batch, seen = {"text": pack_sequence([X, X[:3]]), "graphs": [Graphs()]}, []
    validated(
        [batch], step=lambda b: seen.append(b) or {"loss": 1}, model=nn.Linear(1, 1, device="meta")
    )
    text, (graphs,) = seen[0].values()
    assert (type(text), text.data.is_meta, text.batch_sizes.is_cpu) == (PackedSequence, True, True)
    assert (type(graphs), graphs.x.is_meta, batch["graphs"][0].x.is_cpu) == (Graphs, True, True)


@pytest.mark.parametrize(
    ("device", "loader", "expected"),
    [("cuda", LOADER, True), ("cuda", [], False), ("mps", LOADER, False)],
)
def test_a_copy_waits_unless_it_is_known_to_be_safe(device, loader, expected):
    class Noting(torch.Tensor):
        def to(self, device, non_blocking=False):
            return non_blocking

    assert moved([X.as_subclass(Noting)], torch.device(device), loader) == [expected]


@pytest.mark.parametrize(
    "option",
    [
        {"max_batches": 0},
        {"at_start": "no"},
        {"within": torch.no_grad()},
        {"model": [nn.Identity()]},
        {"loss_fn": "mse"},
        {"loss_fn": nn.MSELoss},
        {"model": Net},
        {"step": 1},
        {"name": ["test"]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_wrong_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=f"Validation: {next(iter(option))} must"):
        oo.Validation(LOADER, **option)


@pytest.mark.parametrize("loader", ["data/held_out", {"held_out": LOADER}, 3], ids=type)
def test_what_is_no_loader_is_refused_at_once(loader):
    with pytest.raises(TypeError, match="needs a loader first"):
        oo.Validation(loader)


def test_a_missing_item_names_step():
    with pytest.raises(KeyError, match=r"(?s)needs 'tags'.*step="):
        validated(LOADER, oo.Accuracy(keys=("tags", "targets")), model=nn.Identity())


def test_evaluate_publishes_on_its_schedule_and_at_the_end(tmp_path):
    evaluate = oo.Evaluate(lambda: {"at": obs.clock.global_step}, "test").every(global_step=2)
    obs = oo.ObserverList(evaluate, oo.Logger(tmp_path))
    for _ in obs.steps(5):
        pass
    assert {row["test_at"] for row in oo.read_log(tmp_path) if "test_at" in row} == {2, 4, 5}
    assert evaluate.run() == obs.value() == {"test_at": 5}


def test_evaluate_drives_a_decision_that_waits_for_it():
    scores = iter([1, 2, 2, 2])
    evaluate = oo.Evaluate(lambda: {"reward": next(scores)}).every(epoch=2)
    obs = oo.ObserverList(evaluate, oo.EarlyStopping("reward", mode="max", patience=1))
    assert list(obs.epochs(10))[-1] == 6


def test_an_epochs_body_gets_the_same_result_when_it_is_resumed(tmp_path):
    def run(kill_at):
        evaluate = oo.Evaluate(lambda: {"at": obs.clock.global_step}).every(epoch=0)
        obs = oo.ObserverList(evaluate, oo.Checkpointer(tmp_path, {}).every(batch=1), name="run")
        with contextlib.suppress(jobs.Killed), obs:
            for _ in obs.epochs(1):
                seen.append(evaluate.run())
                for batch in obs.batches(range(3)):
                    if batch == kill_at:
                        raise jobs.Killed

    seen = []
    run(2)
    run(None)
    assert seen == [{"at": 0}] * 2


def test_evaluate_never_changes_the_weights():
    def weights(evaluates):
        def estimate():
            assert not torch.is_grad_enabled()
            x, y = next(iter(DataLoader(jobs.Noisy(10), 4, shuffle=True)))
            return {"estimate": F.cross_entropy(job.model(x), y) + random.random()}

        job = jobs.Job()
        job.train(oo.ObserverList(*[oo.Evaluate(estimate).every(global_step=2)] * evaluates))
        return job.weights()

    assert weights(False) == weights(True)


def test_evaluate_names_what_is_wrong():
    with pytest.raises(TypeError, match="fn must be a function"):
        oo.Evaluate({"reward": 1})
    with pytest.raises(TypeError, match="returned a float"):
        oo.ObserverList(oo.Evaluate(lambda: 1.0)).end_epoch(1)
