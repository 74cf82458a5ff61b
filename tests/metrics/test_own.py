"""A user's own metric is as good as a built-in."""

import copy
import dataclasses
import gc
import warnings
import weakref
from collections import deque

import numpy as np
import pytest
import torch

import olympus_obs as oo
from olympus_obs import extend
from tests.support import feed, pair, through_a_file, value_of


class Own(extend.MergeableMetric):
    def empty(self):
        return extend.Mean()

    def update(self, summary, batch):
        summary.add(batch["x"])

    def compute(self, summary):
        return summary.result()


def both():
    return Own("own"), oo.Average("average", lambda x: x, keys=["x"])


def test_step_rows_have_the_mean_of_their_interval(tmp_path):
    obs = oo.ObserverList(*both(), oo.Logger(tmp_path, 10))
    for step in obs.steps(30):
        obs.record(x=step)
    rows = [(r["own"], r["average"]) for r in oo.read_log(tmp_path) if r["kind"] == "step"]
    assert rows == [(5.5, 5.5), (15.5, 15.5), (25.5, 25.5)]


def test_average_weighs_each_value_alike_and_sees_no_graph():
    def error(predictions, targets):
        assert not predictions.requires_grad
        return (predictions - targets).abs()

    x, y = torch.randn(9, 2, requires_grad=True), torch.randn(9, 2)
    average = oo.Average("error", error, mode="min")
    value = value_of(average, pair(x[:1], y[:1]), pair(x[1:], y[1:]))
    assert value == {"error": pytest.approx((x - y).abs().mean().item())}
    assert average.modes() == {"error": "min"}


def test_a_subclasss_names_are_its_own():
    names = ["label", "window", "series", "batch", "better", "mode", "optional", "_series", "_name"]

    class Crowded(Own):
        def __init__(self):
            super().__init__("own")
            for name in names:
                setattr(self, name, "mine")
            self.name = self.state.name = self.state.series = "mine"

    first, second = feed(oo.ObserverList(Crowded()), {"x": 1}), oo.ObserverList(Crowded())
    first[0].state.series = "changed"
    second.load_state_dict(through_a_file(first.state_dict()))
    assert (feed(second, {"x": 3}).value(), second[0].state.series) == ({"own": 2}, "changed")
    assert {getattr(second[0], name) for name in names} == {"mine"}


def test_a_refused_batch_neither_moves_the_window_nor_ends_the_epochs_value():
    class Choosy(Own):
        def update(self, summary, batch):
            if batch["x"] < 0:
                raise extend.BadBatch("needs x to be 0 or more.")
            return batch["x"] > 0 and super().update(summary, batch)

    obs = oo.ObserverList(Choosy("recent", window=2), Choosy("epoch"))
    feed(obs, {"x": 1}, {"x": 3}).end_epoch(1)
    with pytest.raises(ValueError, match="Choosy needs x"):
        feed(obs, {"x": 0}, {"x": -1})
    assert obs.value() == {"recent": 2, "epoch": 2}


def test_a_copy_goes_its_own_way_and_a_dropped_list_frees_its_model():
    obs = feed(oo.ObserverList(Own("own"), oo.F1(2), task=torch.nn.Linear(1, 1)))
    twin = copy.deepcopy(obs)
    feed(obs, {"x": 1} | pair([1], [1]))
    model = weakref.ref(obs.task)
    gc.disable()
    try:
        del obs
        assert model() is None
    finally:
        gc.enable()
    assert feed(twin, {"x": 5} | pair([0], [1])).value() == {"own": 5, "f1": 0}


def test_mistakes_in_a_subclass_are_named():
    class Forgetful(Own):
        def __init__(self):
            pass

    class Plain(Own):
        def empty(self):
            return []

    with pytest.raises(TypeError, match=r"Forgetful.*super\(\).__init__"):
        oo.ObserverList(Forgetful())
    with pytest.raises(TypeError, match=r"Plain.empty\(\) gave a list"):
        oo.ObserverList(Plain("plain"))
    with pytest.raises(TypeError, match=r"function for 'a'.*not a NoneType"):
        value_of(oo.Average("a", lambda x: None, keys=["x"]), {"x": 1})
    with pytest.raises(ValueError, match="one weight for all values"):
        extend.Mean().add(np.ones(3), np.ones(3))


def made_of(empty, update=Own.update, compute=Own.compute, **options):
    methods = {"empty": lambda self: empty(), "update": update, "compute": compute}
    return type("Made", (extend.MergeableMetric,), methods)("made", **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"worst": -np.inf}, r"worst is -inf.*Max\(\)"),
        ({"worst": None}, "worst is None"),
        ({"seen": 1e-9}, "start as 0"),
        ({"counts": [0, 0]}, "counts is"),
        ({"means": [extend.Mean()]}, "ByName"),
        ({"mean": extend.Mean()}, "mean is the same object each time"),
        ({"hits": torch.zeros(3)}, r"hits is a tensor.*Total\(\)"),
        ({"merge": 0}, "hides a method"),
    ],
)
def test_a_summary_that_would_merge_wrongly_is_refused(fields, message):
    with pytest.raises(TypeError, match=message):
        oo.ObserverList(made_of(lambda: extend.Accumulator(**fields)))


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda _, s, batch: setattr(s, "hits", s.hits + batch["x"]), "hits has become a tensor"),
        (lambda _, s, batch: setattr(s, "seen", 1), "seen is missing"),
        (lambda _, s, batch: extend.Accumulator(hits=s.hits + 1), "returned a new summary"),
    ],
)
def test_so_is_such_an_update(update, message):
    with pytest.raises(TypeError, match=message):
        value_of(made_of(lambda: extend.Accumulator(hits=0), update), {"x": torch.ones(()).half()})


@pytest.mark.parametrize("window", ["global", 3])
@pytest.mark.parametrize("kind", [extend.Total, extend.Moments, extend.Samples])
def test_a_changed_shape_is_not_broadcast(kind, window):
    metric = made_of(kind, compute=lambda *_: None, window=window)
    with pytest.raises(ValueError, match=rf"{kind.__name__} got items of shape \(.*3,?\) after"):
        value_of(metric, {"x": torch.ones(2, 1)}, {"x": torch.ones(2, 3)})


@pytest.mark.parametrize(
    "given", [None, "3", torch.tensor([1j]), [[1], [2, 3]], torch.eye(2).max(1)]
)
@pytest.mark.parametrize("kind", [extend.Mean, extend.Total, extend.Moments, extend.Samples])
def test_what_is_no_real_number_is_refused(kind, given):
    with pytest.raises(TypeError, match=r"real numbers|gives indices too"):
        kind().add(given)


def test_a_list_of_tensors_with_graphs_is_numbers():
    losses = [torch.ones((), requires_grad=True), torch.tensor(2.0).bfloat16()]
    assert value_of(Own("own"), {"x": losses}) == {"own": 1.5}


def test_compute_may_change_what_it_reads():
    def variance(self, summary):
        count, _, squares = summary.read()
        squares /= count
        return squares[0]

    obs = feed(oo.ObserverList(made_of(extend.Moments, compute=variance)), {"x": [[1.0], [5.0]]})
    assert [obs.value(), obs.value()] == [{"made": 4}] * 2


def test_names_may_be_labels_from_a_tensor():
    def update(self, summary, batch):
        for label in batch["x"]:
            summary[label].add(batch.get("weight", 1))

    def compute(self, summary):
        return {label: summary[label].result() for label in summary if 9 not in summary}

    metric = made_of(lambda: extend.ByName(extend.Sum), update, compute)
    batches = {"x": torch.tensor([1, 1, 2])}, {"x": np.array([1]), "weight": 10}
    assert value_of(metric, *batches) == {"made_1": 12, "made_2": 1}


def test_fields_in_slots_merge_and_resume():
    @dataclasses.dataclass(slots=True)
    class Count(extend.Accumulator):
        total: int = 0

    def update(self, summary, batch):
        summary.total += batch["x"]

    first, second = (
        oo.ObserverList(made_of(Count, update, lambda _, s: s.total, window=2)) for _ in range(2)
    )
    second.load_state_dict(through_a_file(feed(first, {"x": 1}, {"x": 2}).state_dict()))
    assert feed(second, {"x": 4}).value() == {"made": 6}


def test_a_deque_is_a_list_of_items():
    assert value_of(oo.Scalar("x"), {"x": deque([1, 2])}, {"x": deque([6])}) == {"x": 3}


def test_a_softmax_keeps_confident_scores_apart():
    logits = torch.tensor([[0.0, 20], [0, 25], [25, 0], [20, 0]])
    metric = oo.AUROC(softmax=True, average=None)
    assert value_of(metric, pair(logits, [0, 1, 0, 0])) == {"auroc": [1, 1]}


def test_a_number_may_be_a_name():
    obs = oo.ObserverList(oo.Scalar(0), oo.Scalar("x", name=1), oo.Memory(name=0))
    assert feed(obs, {0: 5, "x": 6}).value().items() >= {"0": 5, "1": 6}.items()


@pytest.mark.parametrize(("epochs", "batches"), [(0, 0), (3, 2), (3, 0)])
@pytest.mark.parametrize(
    ("make", "key"),
    [
        (oo.Loss, "'loss'"),
        (oo.NaNGuard, "'loss'"),
        (lambda: oo.F1(3, keys=("head", "tags")), "'head'"),
        (lambda: Own("own"), "'x'"),
        (oo.Scalars, "scalars"),
    ],
)
def test_a_metric_with_no_input_warns_once(make, key, epochs, batches):
    obs = oo.ObserverList(make(), oo.Speed())
    with pytest.warns(oo.ObserverWarning, match=f"got no input.*needs {key}") as caught:
        for _ in obs.epochs(epochs) if epochs else obs.steps(3):
            for _ in obs.batches(range(batches)) if batches else ():
                pass
    assert len(caught) == 1


def test_input_now_and_then_or_before_a_resume_is_no_silence():
    first, second = (oo.ObserverList(oo.Loss(), oo.Scalar("x")) for _ in range(2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in first.steps(4):
            if step == 2:
                first.record(loss=1, x=2)
        second.load_state_dict(first.state_dict())
        assert list(second.steps(6)) == [5, 6]
    assert second.value() == {"loss": 1, "x": 2}


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (lambda: oo.Loss(name=[3]), "Loss: name"),
        (lambda: oo.Accuracy(keys="logits"), "Accuracy: keys"),
        (lambda: oo.Accuracy(ignore_index="pad"), "Accuracy: ignore_index"),
        (lambda: oo.Accuracy(soft_targets="yes"), "Accuracy: soft_targets"),
        (lambda: oo.Accuracy(soft_targets=True, average="macro"), "Accuracy: soft_targets"),
        (lambda: oo.F1(3, threshold="0.5"), "F1: threshold"),
        (lambda: oo.F1(average="binary", multilabel=True), "F1: multilabel"),
        (lambda: oo.ConfusionMatrix(3, multilabel=True), "ConfusionMatrix: multilabel"),
        (lambda: oo.AUROC(class_dim="last"), "AUROC: class_dim"),
        (lambda: oo.AUROC(softmax=True, multilabel=True), "AUROC: softmax"),
        (lambda: oo.MSE(keys=("a", "b", "c")), "MSE: keys"),
        (lambda: oo.Scalar(["a", "b"]), "Scalar: key"),
        (lambda: oo.Scalars(["mean"]), "Scalars has no method"),
        (lambda: oo.Speed("1e9"), "Speed: flops_per_sample"),
        (lambda: oo.Memory(name=[1]), "Memory: name"),
        (lambda: oo.Average("a", "mean"), "Average: fn"),
        (lambda: oo.Average("a", abs, keys="x"), r"Average: keys.*\('x',\)"),
        (lambda: oo.Average("a", abs, mode="up"), "Average: mode"),
        (lambda: type("Mine", (oo.Observer,), {}, every={"step": 1}), "Mine: a unit of every"),
        (lambda: type("Mine", (oo.Observer,), {}, every=1), "Mine: every needs a unit"),
        (lambda: type("Mine", (oo.Observer,), {}, same_on_ranks="k"), "Mine: same_on_ranks"),
        (lambda: oo.ObserverList(distributed=1), "distributed must be"),
        (lambda: oo.ObserverList().batches(5), r"batches\(\) needs a loader"),
        (lambda: oo.ObserverList().steps(3, 5), r"steps\(\) needs a loader"),
        (lambda: oo.ObserverList().request_stop("why", error="text"), "error must be"),
        (lambda: oo.ObserverList().set_totals(max_steps="3"), "max_steps must be"),
    ],
)
def test_wrong_options_are_named(make, option):
    with pytest.raises((TypeError, ValueError), match=option):
        make()
