"""Language models, several heads and labels, mixup, episodes, and batches that are no pairs."""

import dataclasses
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import olympus_obs as oo
from olympus_obs.metrics import shapes
from tests.devices import remote
from tests.metrics.test_references import PLACES, RATIOS, in_batches
from tests.support import feed, pair, value_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:sklearn"),
    pytest.mark.usefixtures("device_waits"),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("class_dim", [1, -1])
@pytest.mark.parametrize("padding", [-100, 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("piece", [5, 20, 150])
def test_next_token(class_dim, padding, dtype, piece, monkeypatch):
    monkeypatch.setattr(shapes, "_PIECE", piece)
    # As long as the vocabulary is large, so that no shape gives the classes' dimension away.
    logits, labels = torch.randn(12, 9, 7).to(dtype)[:, 2:], torch.randint(1, 7, (12, 7))
    labels[::2, 4:] = labels[5] = padding
    scores, targets = logits[:, :-1].reshape(-1, 7).double(), labels[:, 1:].reshape(-1)
    scores, targets = scores[targets != padding], targets[targets != padding]
    options = {"class_dim": class_dim, "ignore_index": padding}
    obs = oo.ObserverList(
        *(oo.Accuracy(k, **options) for k in (1, 3)), oo.Perplexity(**options), oo.F1(7, "micro")
    )
    for part in zip(logits.split([5, 1, 6]), labels.split([5, 1, 6]), strict=True):
        context = oo.next_token(*part, ignore_index=padding)
        assert context["predictions"].data_ptr() == part[0].data_ptr()
        feed(obs, context)
    order = scores.argsort(dim=1, descending=True, stable=True)
    top1, top3 = ((order[:, :k] == targets[:, None]).sum().item() / len(targets) for k in (1, 3))
    perplexity = F.cross_entropy(scores, targets).exp().item()
    assert list(obs.value().values()) == pytest.approx([top1, top3, perplexity, top1])
    assert (obs.clock.samples, obs.clock.tokens) == (12, len(targets))


def test_next_token_refuses_what_is_shifted_already():
    with pytest.raises(ValueError, match=r"\(2, 4, 9\).*\(2, 5\).*shifted"):
        oo.next_token(torch.zeros(2, 4, 9), torch.zeros(2, 5).long())


def test_next_token_names_a_wrong_argument():
    logits, labels = torch.zeros(2, 4, 9), torch.zeros(2, 4).long()
    assert oo.next_token(logits, labels, None)["tokens"] == 6
    with pytest.raises(TypeError, match="labels, not a NoneType"):
        oo.next_token(logits, None)
    with pytest.raises(TypeError, match="next_token: ignore_index"):
        oo.next_token(logits, labels, "pad")


class PeakBytes(TorchDispatchMode):
    """The most that the results of operations, views aside, hold at one time."""

    now = peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = () if func.is_view or func._schema.is_mutable else tree_leaves(result)
        for tensor in filter(torch.is_tensor, made):
            self.add(tensor.nbytes)
            weakref.finalize(tensor.untyped_storage(), self.add, -tensor.nbytes)
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("device", "shape"), [("meta", (8, 512, 50257)), ("cpu", (2, 60, 50257))])
def test_metrics_on_large_logits_work_in_pieces(dtype, device, shape):
    logits = torch.zeros(shape, dtype=dtype, device=device)
    labels = torch.zeros(shape[:2], dtype=torch.long, device=device)
    obs = oo.ObserverList(oo.Accuracy(), oo.Accuracy(5), oo.Perplexity(), oo.F1(50257))
    with PeakBytes() as memory:
        feed(obs, oo.next_token(logits, labels))
    assert 0 < memory.peak < logits.nbytes / 4


def test_each_head_has_its_own_keys():
    a, b, y = torch.randn(9, 3).softmax(1), torch.randn(9, 3).softmax(1), torch.arange(9) % 3
    for kind, targets in [
        *((kind, y) for kind in (oo.Accuracy, oo.Perplexity, oo.AUROC, oo.AveragePrecision)),
        *((lambda kind=kind, **o: kind(3, **o), y) for kind in (oo.F1, oo.ConfusionMatrix)),
        *((kind, a.flip(0)) for kind in (oo.MAE, oo.MSE, oo.R2)),
    ]:
        obs = oo.ObserverList(kind(name="first"), kind(keys=("b", "b_targets"), name="second"))
        feed(obs, pair(a, targets.flip(0)) | {"b": b, "b_targets": targets})
        assert obs.value() == value_of(kind(name="first"), pair(a, targets.flip(0))) | value_of(
            kind(name="second"), pair(b, targets)
        )
    other_head = {"loss": 0.0, "b": b, "y": y}
    value = value_of(oo.Perplexity(keys=("b", "y")), other_head)["perplexity"]
    assert value == pytest.approx(F.cross_entropy(b, y).exp().item())


def tagged(count=30, labels=4):
    random = np.random.default_rng(0)
    targets = random.integers(0, 2, (count, labels))
    return np.round(random.normal(targets - 0.5), 1), targets


@PLACES
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
def test_several_labels(place, average):
    scores, targets = tagged()
    for metric, reference in (
        (oo.AUROC, sk.roc_auc_score),
        (oo.AveragePrecision, sk.average_precision_score),
    ):
        value = in_batches(metric(average=average, multilabel=True), scores, targets, [1, 9], place)
        assert value == pytest.approx(reference(targets, scores, average=average), rel=1e-12)
    scores[:, 2], targets[:, 2] = -1, 0  # A label that never occurs.
    for metric, reference in RATIOS.items():
        expected = reference(targets, scores > 0, average=average, zero_division=0)
        for made, given in (
            (metric(4, average, threshold=0), (scores, targets.astype("float32"))),
            (metric(4, average, multilabel=True), (scores > 0, targets.astype(bool))),
        ):
            assert in_batches(made, *given, [1, 9], place) == pytest.approx(expected, rel=1e-12)


@PLACES
def test_a_single_label_may_be_ignored(place):
    scores, targets = tagged(labels=2)
    targets[::3, 0] = -100
    columns = [(t[t >= 0], s[t >= 0]) for t, s in zip(targets.T, scores.T, strict=True)]
    f1 = in_batches(oo.F1(2, None, threshold=0, multilabel=True), scores, targets, [7], place)
    auroc = in_batches(oo.AUROC(average=None, multilabel=True), scores, targets, [7], place)
    assert f1 == pytest.approx([sk.f1_score(t, s > 0) for t, s in columns])
    assert auroc == pytest.approx([sk.roc_auc_score(t, s) for t, s in columns])


def test_two_classes_pool_several_labels_only_if_told():
    scores, targets = tagged(labels=3)
    pooled = {
        "f1": pytest.approx(sk.f1_score(targets.ravel(), scores.ravel() > 0, average="macro"))
    }
    with pytest.raises(ValueError, match="num_classes=3 and multilabel=True"):
        value_of(oo.F1(2, threshold=0), pair(scores, targets))
    assert value_of(oo.F1(2, threshold=0, multilabel=False), pair(scores, targets)) == pooled


@PLACES
def test_logits_of_several_classes_are_ranked_as_probabilities(place):
    targets = torch.arange(60) % 3
    logits = torch.randn(60, 3).double() + F.one_hot(targets) + 3 * torch.randn(60, 1)
    expected = {
        "auroc": pytest.approx(sk.roc_auc_score(targets, logits.softmax(1), multi_class="ovr"))
    }
    assert value_of(oo.AUROC(softmax=True), place(pair(logits, targets))) == expected
    assert value_of(oo.AUROC(), place(pair(logits.log_softmax(1), targets))) == expected
    assert value_of(oo.AUROC(), place(pair(logits.softmax(1), targets))) == expected
    assert value_of(oo.AUROC(softmax=False), place(pair(logits, targets))) != expected


@pytest.mark.parametrize("window", ["epoch", 4])
def test_logits_that_first_look_like_probabilities(window):
    targets, logits = torch.arange(60) % 3, 3 * torch.randn(60, 3)
    logits[:50] = torch.rand(50, 3)
    obs = oo.ObserverList(oo.AveragePrecision(window=window))
    for batch in zip(logits.split(10), targets.split(10), strict=True):
        value = feed(obs, pair(*batch)).value()["average_precision"]
    rows = slice(0 if window == "epoch" else 20, None)
    expected = sk.average_precision_score(F.one_hot(targets[rows]), logits[rows].softmax(1))
    assert value == pytest.approx(expected)


@PLACES
def test_soft_targets(place):
    mixed = place(pair([[2.0, 1.0], [0.0, 1.0]], [[0.7, 0.3], [0.9, 0.1]]))
    assert value_of(oo.Accuracy(soft_targets=True), mixed) == {"accuracy": pytest.approx(0.4)}
    unmixed = place(pair([[2.0, 1.0], [0.0, 1.0]], [0, -100]))
    value = value_of(oo.Accuracy(soft_targets=True), mixed, unmixed)
    assert value == {"accuracy": pytest.approx(0.6)}
    scores, shares = torch.randn(5, 4, 3), torch.rand(5, 4, 3).softmax(1)
    expected = shares.gather(1, scores.topk(2, 1).indices).sum(1).mean().item()
    value = value_of(oo.Accuracy(2, soft_targets=True), place(pair(scores, shares)))
    assert value == {"top2_accuracy": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("metric", "shapes", "argument"),
    [
        (oo.Accuracy(), [(4, 3), (4, 3)], "soft_targets=True"),
        (oo.Accuracy(soft_targets=True), [(4,), (4,)], "class_dim="),
        (oo.Accuracy(class_dim=-1), [(4, 3, 5), (4, 5)], "class_dim=1"),
        (oo.F1(3, threshold=0), [(4, 5), (4, 5)], "multilabel=True"),
        (oo.F1(3, multilabel=True), [(4, 3), (4, 3)], "threshold=0"),
        (oo.AUROC(multilabel=True), [(4, 3), (4,)], "multilabel=True"),
        (oo.MSE(), [(4, 3), (4,)], "keys="),
    ],
)
def test_shapes_that_fit_no_reading(metric, shapes, argument):
    with pytest.raises(ValueError, match=f"^{metric.name()}") as caught:
        value_of(metric, pair(*map(torch.zeros, shapes)))
    assert all(str(part) in str(caught.value) for part in (*shapes, argument))


@pytest.mark.parametrize(
    "kind", [list, np.array, torch.tensor, lambda items: remote({"x": torch.tensor(items)})["x"]]
)
@pytest.mark.parametrize("returns", [[[1, 2], [], [6]], [[6], [], [1, 2]]])
def test_episode_returns(kind, returns):
    obs = oo.ObserverList(*(oo.Scalar("returns", m, name=m) for m in ("mean", "max", "median")))
    feed(obs, *({"returns": kind(items), "batch_size": 32} for items in returns))
    assert obs.value() == {"mean": 3.0, "max": 6, "median": 2}


def test_a_tensor_of_one_item_weighs_its_batch_until_another_length_is_seen():
    batches = [{"x": torch.tensor([x]), "batch_size": size} for x, size in ((1.0, 3), (5.0, 1))]
    first, second = feed(oo.ObserverList(oo.Scalar("x")), *batches), oo.ObserverList(oo.Scalar("x"))
    assert first.value() == {"x": 2}
    feed(first, {"x": torch.zeros(0)}).end_epoch(1)
    second.load_state_dict(first.state_dict())
    assert feed(second, *batches).value() == {"x": 3}


def test_scalars_leave_out_what_is_not_theirs():
    others = oo.Scalar("norm", "max"), oo.Average("margin", abs, keys=["margin"]), oo.Loss()
    obs = oo.ObserverList(oo.Scalars(), *others, name="train")
    for step in obs.steps(2):
        size = 5 - 2 * step
        obs.record(loss=1, tokens=9, batch_size=size, norm=step, margin=-1, text="a")
        obs.record(kl=torch.tensor(4.0 * step), hidden=torch.zeros(size), **{f"in{step}": step})
    expected = {"kl": 5, "in1": 1, "in2": 2, "norm": 2, "margin": 1, "loss": 1}
    assert obs.value() == {f"train_{name}": value for name, value in expected.items()}


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    label: torch.Tensor


@pytest.mark.parametrize(
    "wrap", [Sample, lambda x, y: {"x": x, "labels": y}, lambda x, y: {"target": y, "x": x}]
)
def test_default_targets_in_dicts_and_objects(wrap):
    obs = oo.ObserverList(oo.Accuracy())
    obs.end_batch(1, wrap(torch.eye(4), torch.tensor([0, 1, 2, 0])), {"predictions": torch.eye(4)})
    assert (obs.value(), obs.clock.samples) == ({"accuracy": 0.75}, 4)


@pytest.mark.parametrize("wrap", [dict, types.SimpleNamespace])
def test_a_batch_of_graphs_weighs_its_graphs(wrap):
    obs = oo.ObserverList(oo.Loss())
    for loss, nodes, graphs in ((1, 10, 3), (5, 90, 1)):
        obs.end_batch(1, wrap(x=torch.zeros(nodes, 2), y=torch.zeros(graphs)), {"loss": loss})
    assert (obs.value(), obs.clock.samples) == ({"loss": 2}, 4)


def test_other_targets_that_disagree_on_the_size_warn_once():
    obs, batch = oo.ObserverList(oo.Loss()), {"images": torch.zeros(2, 3), "labels": torch.zeros(7)}
    obs.end_batch(1, batch, {"loss": 1, "batch_size": 2})
    with pytest.warns(oo.ObserverWarning, match="2 samples.*7 rows.*batch_size") as caught:
        for step in (2, 3):
            obs.end_batch(step, batch, {"loss": 1})
    assert (len(caught), obs.clock.samples) == (1, 6)


def test_a_sequences_labels_are_never_the_default_targets():
    ids = torch.randint(2, (2, 5))
    batch = {"input_ids": ids, "labels": ids}
    for predictions in (torch.randn(2, 5, 7), ids):
        with pytest.raises(KeyError, match=r"Accuracy needs 'targets'.*next_token"):
            oo.ObserverList(oo.Accuracy(class_dim=-1)).end_batch(
                1, batch, {"predictions": predictions}
            )
    tagging = oo.ObserverList(oo.F1(5, "micro", threshold=0.5))
    tagging.end_batch(1, batch, {"predictions": ids.float()})
    assert tagging.value() == {"f1": 1}
