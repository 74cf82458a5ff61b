"""Usual batches go to the observers in series, and nothing that can be read shows it."""

import copy
import gc
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import olympus_obs as oo
from olympus_obs.extend import Mean, MergeableMetric, series_of
from tests.support import Timer

STEPS = 90
_random = torch.Generator().manual_seed(0)
SCORES = torch.randn(STEPS, 8, 5, generator=_random)
TARGETS = torch.randint(5, (STEPS, 8), generator=_random)


class Lengths(oo.Observer, every={"batch": 1}):
    """Notes how many batches each call stood for. With `most=1` its list holds none."""

    def __init__(self, most):
        self.most, self.lengths, self.seen = most, [], 0

    def on_plan_series(self, task):
        return self.most

    def on_end_batch(self, task, step, input=None, context=None):
        self.lengths.append((batches := self.observers.clock.batches) - self.seen)
        self.seen = batches


def loader(time):
    for batch in zip(SCORES, TARGETS, strict=True):
        time.now += 2**-10  # Powers of two, so that no sum of them is rounded.
        yield [each.clone() for each in batch]


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


#: What a body may do besides training. What it gives is compared.
ACTIONS = {
    "value": lambda obs: obs.value(),
    "metric": lambda obs: obs["Accuracy"].value(),
    "series": lambda obs: series_of(obs["Loss"]).current().result(),
    "metric's state": lambda obs: obs["Loss"].state_dict(),
    "metric's copy": lambda obs: copy.deepcopy(obs["Loss"]).value(),
    "copy": lambda obs: pickle.loads(pickle.dumps(obs)).value(),
    "thread": lambda obs: in_a_thread(obs.value),
    "calls": lambda obs: obs.costs()["Loss"]["calls"],
    "state": lambda obs: obs.state_dict()["Loss"],
    "load": lambda obs: obs["Loss"].load_state_dict(oo.Loss().state_dict()),
    "publish": lambda obs: obs.publish(score=obs.clock.batch),
    "sync": lambda obs: obs.sync(),
    "append": lambda obs: obs.append(oo.Loss(name=f"since_{obs.clock.batches}")),
    "throttle": lambda obs: obs["Accuracy"].every(batch=7) and None,
    "stop": lambda obs: obs.request_stop("enough"),
}
CHANGES = "padded", "weighted", "summed", "short", "divided", "slow", "break", "raise"


def train(obs, time, events, epochs=2):
    seen = []
    with suppress(ZeroDivisionError), obs:
        for _ in obs.epochs(epochs):
            for number, (scores, targets) in enumerate(obs.batches(loader(time))):
                event, time.now = events.get(number), time.now + 2**-9
                if event in ACTIONS:
                    seen.append(ACTIONS[event](obs))
                elif event == "padded":
                    targets[:3] = -100
                elif event == "short":
                    scores, targets = scores.resize_(3, 5), targets.resize_(3)
                elif event == "slow":
                    time.now += 1
                elif event == "break":
                    break
                elif event == "raise":
                    raise ZeroDivisionError
                logits = scores.requires_grad_() * 2
                weight = torch.arange(1.0, 6) if event == "weighted" else None
                reduction = "sum" if event == "summed" else "mean"
                loss = F.cross_entropy(logits, targets, weight, reduction=reduction)
                loss.backward()
                obs.record(loss=loss, predictions=logits)
                if event == "divided":
                    loss /= 4
            seen.append(obs.value())
    return [*seen, obs.value(), obs.clock.samples, obs.costs()["Loss"]["calls"]]


def both_ways(folder, events, extra=lambda: [], **options):
    """What was read and logged with each batch sent alone, and with series; and their lengths."""
    results = []
    for most in 1, 100:
        stack = oo.Loss(), oo.Accuracy(), oo.Speed(), oo.Progress(file=io.StringIO())
        logger, time = oo.Logger(folder / str(most), **options), Timer()
        obs = oo.ObserverList(*stack, logger, lengths := Lengths(most), *extra(), timer=time)
        seen = train(obs, time, events)
        results.append((seen, (folder / str(most) / "metrics.jsonl").read_text()))
    return *results, lengths.lengths


@pytest.mark.parametrize("options", [{}, {"interval": 7, "by_epoch": False}, {"interval": 1000}])
def test_a_series_gives_the_values_of_all_samples_and_the_same_rows(tmp_path, options):
    alone, held, lengths = both_ways(tmp_path, {}, **options)
    assert held == alone
    assert sum(lengths) == 2 * STEPS
    assert sum(n for n in lengths if n > 1) > STEPS
    values, scores, targets = held[0][0], 2 * SCORES.flatten(0, 1), TARGETS.flatten()
    assert values["loss"] == pytest.approx(F.cross_entropy(scores, targets).item())
    assert values["accuracy"] == (scores.argmax(1) == targets).sum().item() / len(targets)
    assert (values["step_time"], values["data_time"]) == (3 * 2**-10, 2**-10)


@pytest.mark.parametrize("event", [*ACTIONS, *CHANGES])
def test_whatever_cuts_a_series_short_finds_all_batches_counted(tmp_path, event):
    alone, held, lengths = both_ways(tmp_path, {55: event}, ignore_last=False)
    assert held == alone
    assert 10 in lengths


@settings(max_examples=20)
@given(st.dictionaries(st.integers(17, STEPS), st.sampled_from([*ACTIONS, *CHANGES]), max_size=6))
def test_any_mix_of_events_gives_the_same(tmp_path_factory, events):
    alone, held, _ = both_ways(tmp_path_factory.mktemp("run"), events)
    assert held == alone


@pytest.mark.parametrize(
    "schedule", [{"batch": 25}, {"global_step": 25}, {"seconds": 0.07}, {"samples": 200}]
)
def test_another_observer_is_due_at_the_same_batches_and_gets_their_own_results(tmp_path, schedule):
    calls = []

    def extra():
        def note(task, step, input, context):
            calls[-1].append((step, input[1].tolist(), context["predictions"].tolist()))

        calls.append([])
        return [oo.Callback(on_end_batch=note).every(**schedule)]

    alone, held, lengths = both_ways(tmp_path, {}, extra)
    assert held == alone
    assert calls[0] == calls[1] != []
    assert (max(lengths) > 1) == ("samples" not in schedule)


class OwnLoss(oo.Loss):
    """It may do anything with a batch."""


@pytest.mark.parametrize(
    "make",
    [
        lambda: OwnLoss(name="own"),
        lambda: oo.Loss(name="recent", window=5),
        lambda: oo.Callback(on_end_batch=lambda *args: None),
    ],
)
def test_no_batch_is_held_from_an_observer_that_needs_each(tmp_path, make):
    assert set(both_ways(tmp_path, {}, lambda: [make()])[2]) == {1}


class Margin(MergeableMetric):
    """A user's metric that takes series, and reads them as it does any batch."""

    on_plan_series = MergeableMetric.on_plan_series

    def empty(self):
        return Mean()

    def update(self, summary, batch):
        own = batch["predictions"].gather(1, batch["targets"][:, None])
        summary.add(own.double() - batch.number("loss"))

    def compute(self, summary):
        return summary.result()


def test_a_metric_finds_all_the_samples_of_a_series_in_its_batch(tmp_path):
    def extra():
        return [Margin("margin"), oo.Accuracy(top_k=2), oo.Accuracy(ignore_index=0, name="others")]

    alone, held, lengths = both_ways(tmp_path, {}, extra)
    assert held[0][0] == pytest.approx(alone[0][0], rel=1e-12)
    assert 10 in lengths


def feed(obs, batches, unpack=lambda batch: batch):
    for batch in obs.batches(batches):
        scores, targets = unpack(batch)
        logits = scores.clone().requires_grad_() * 2
        obs.record(loss=F.cross_entropy(logits, targets), predictions=logits)


@pytest.mark.filterwarnings("ignore:A batch counts as")
def test_a_batch_whose_size_is_in_doubt_counts_alike_each_time():
    obs = oo.ObserverList(oo.Loss(), oo.Accuracy(), timer=Timer())
    batches = [{"id": y[:2], "x": x, "labels": y} for x, y in loader(Timer())]
    feed(obs, batches, lambda batch: (batch["x"], batch["labels"]))
    assert obs.clock.samples == 2 * STEPS


def test_a_dropped_list_frees_its_model_at_once():
    obs = oo.ObserverList(oo.Loss(), oo.Accuracy(), task=torch.nn.Identity(), timer=Timer())
    model = weakref.ref(obs.task)
    feed(obs, loader(Timer()))
    gc.disable()
    try:
        del obs
        assert model() is None
    finally:
        gc.enable()


def interrupt(obs):
    raise KeyboardInterrupt


@pytest.mark.parametrize("handler", [oo.ObserverList.value, interrupt])
@pytest.mark.parametrize("place", ["HeldBatches.close", "Batch.open", "Speed.update"])
def test_a_signal_while_a_series_is_sent_leaves_each_batch_counted_once(handler, place):
    def signal(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == place and obs.run.batch.held:
            sys.setprofile(None)
            ended.append(obs.clock.batch)
            handler(obs)

    obs, ended = oo.ObserverList(oo.Speed(), oo.Loss(), oo.Accuracy(), timer=Timer()), []
    sys.setprofile(signal)
    with suppress(KeyboardInterrupt):
        feed(obs, loader(Timer()))
    sys.setprofile(None)
    assert len(ended) == 1
    count = obs.clock.batch
    scores, targets = 2 * SCORES[:count].flatten(0, 1), TARGETS[:count].flatten()
    assert obs.value()["loss"] == pytest.approx(F.cross_entropy(scores, targets).item())
    assert obs.value()["accuracy"] == (scores.argmax(1) == targets).sum().item() / len(targets)


def run_until_refused(results):
    obs = oo.ObserverList(oo.Loss(), oo.Accuracy(), lengths := Lengths(100), timer=Timer())
    with pytest.raises((KeyError, ValueError), match="Accuracy") as caught:
        for number, (scores, targets) in enumerate(obs.batches(loader(Timer()))):
            loss = F.cross_entropy(logits := scores.requires_grad_() * 2, targets)
            more = {"predictions": logits, "targets": targets}
            obs.record(loss=loss, **(results(logits, targets) if number == 50 else more))
    assert max(lengths.lengths) > 1
    assert obs.clock.batch == 51
    return caught.value


def test_a_bad_batch_within_a_series_is_refused_at_once():
    assert "needs 'predictions'" in str(run_until_refused(lambda *_: {}))
    error = run_until_refused(lambda logits, y: {"predictions": logits, "targets": y + 256})
    assert "none of the classes" in str(error)


def test_a_loss_alone_is_held_whatever_its_batches_sizes(tmp_path):
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path), lengths := Lengths(100), timer=Timer())
    batches = [(x[: 1 + n % 8, 0], x[: 1 + n % 8, 1]) for n, x in enumerate(SCORES)]
    for _ in obs.epochs(1):
        for x, y in obs.batches(batches):
            obs.record(loss=F.mse_loss(x.clone().requires_grad_(), y))
    assert max(lengths.lengths) == 10
    expected = F.mse_loss(*map(torch.cat, zip(*batches[-10:], strict=True))).item()
    rows = [row for row in oo.read_log(tmp_path) if row["kind"] == "step"]
    assert rows[-1]["loss"] == pytest.approx(expected)
