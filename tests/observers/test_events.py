"""The event rule, in every loop style."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import olympus_obs as oo
from olympus_obs.observers.batch import describe
from tests.support import Recorder, feed

BATCH_STYLES = ["end", "new with context", "new then end", "new alone"]
EPOCH_STYLES = ["end", "new with context", "new after", "new then end", "new before"]


def expected_events(lengths):
    batches = [
        (f"{p}_batch", s) for n in lengths for s in range(n) for p in ("start", "new", "end")
    ]
    epochs = [(f"{p}_epoch", e) for e in range(len(lengths)) for p in ("start", "new", "end")]
    return batches, epochs


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.sampled_from(BATCH_STYLES),
    st.sampled_from(EPOCH_STYLES),
    st.booleans(),
)
@pytest.mark.parametrize("repeat", range(3))
def test_each_batch_and_epoch_gets_three_events_once(
    repeat, lengths, batch_style, epoch_style, explicit_start
):
    lengths = [n + repeat for n in lengths]
    recorder = Recorder()
    obs = oo.ObserverList(recorder)
    if explicit_start:
        obs.start_train()
    for epoch, length in enumerate(lengths):
        if epoch_style in ("new then end", "new before"):
            obs.new_epoch(epoch)
        for step in range(length):
            if batch_style in ("new then end", "new alone"):
                obs.new_batch(step)
            if batch_style == "new with context":
                obs.new_batch(step, None, {"loss": 1.0})
            elif batch_style != "new alone":
                obs.end_batch(step, None, {"loss": 1.0})
        if epoch_style in ("end", "new then end"):
            obs.end_epoch(epoch)
        elif epoch_style != "new before":
            obs.new_epoch(epoch, {} if epoch_style == "new with context" else None)
    obs.end_train()
    obs.end_train()

    batches, epochs = expected_events(lengths)
    assert [e for e in recorder.events if e[0].endswith("batch")] == batches
    assert [e for e in recorder.events if e[0].endswith("epoch")] == epochs
    assert (recorder.events[0], recorder.events[-1]) == (
        ("start_train", 0),
        ("end_train", sum(lengths)),
    )
    ends = [name for name, _ in recorder.events if name in ("end_batch", "end_epoch", "end_train")]
    assert ends == [e for n in lengths for e in ["end_batch"] * n + ["end_epoch"]] + ["end_train"]
    assert (obs.clock.epoch, obs.clock.batch) == (len(lengths), 0)


def test_new_batch_without_a_context_is_sent_before_the_work():
    recorder = Recorder()
    obs = oo.ObserverList(recorder)
    obs.new_batch(1)
    assert recorder.events[1:] == [("start_batch", 1), ("new_batch", 1)]


def test_an_end_after_a_closing_new_is_not_counted_twice():
    obs = oo.ObserverList(oo.Scalar("x", "sum"))
    obs.new_batch(1, None, {"x": 1})
    with pytest.warns(oo.ObserverWarning, match="end_batch"):
        obs.end_batch(1, None, {"x": 1})
    assert (obs.value(), obs.clock.global_step) == ({"x": 1}, 1)


def test_new_epoch_without_batches_warns_once_and_names_end_epoch():
    obs = oo.ObserverList(Recorder())
    with pytest.warns(oo.ObserverWarning, match="end_epoch") as caught:
        for epoch in range(4):
            obs.new_epoch(epoch)
        obs.end_train()
    assert len(caught) == 1
    assert obs.clock.epoch == 4


def test_an_error_keeps_its_type_and_names_observer_and_event():
    obs = oo.ObserverList(oo.Callback(on_new_batch=lambda task, step, input, context: context["x"]))
    with pytest.raises(TypeError) as caught:
        obs.new_batch(1)
    notes = " ".join(caught.value.__notes__)
    assert "'Callback' in on_new_batch" in notes
    assert "before the work" in notes


@pytest.mark.parametrize(
    ("input", "context", "samples"),
    [
        ((torch.zeros(5, 2), torch.zeros(5)), {}, 5),
        ({"image": torch.zeros(3, 2)}, {}, 3),
        (torch.zeros(6, 2), None, 6),
        (None, {"targets": torch.zeros(4, 9)}, 4),
        ((torch.zeros(5, 2), torch.zeros(5)), {"batch_size": 2}, 2),
        (("text", ["a", "b"]), {}, 2),
        (None, {}, 1),
    ],
)
def test_the_batch_size_has_its_defaults(input, context, samples):
    obs = oo.ObserverList()
    for step in range(3):
        obs.end_batch(step, input, context)
    assert obs.clock.samples == 3 * samples


def test_micro_batches_count_as_batches_but_not_as_updates():
    obs = feed(oo.ObserverList(), *[{"tokens": 7, "update": n % 3 == 2} for n in range(6)])
    assert (obs.clock.batch, obs.clock.global_step, obs.clock.tokens) == (6, 2, 42)


@pytest.mark.parametrize(
    ("step", "context", "error", "message"),
    [
        (1, 0.5, TypeError, "must be a mapping"),
        (1, {"batch_size": -1}, ValueError, "0 or more"),
        (1, {"tokens": torch.ones(2)}, ValueError, "scalar"),
        ({"loss": 1}, None, TypeError, "whole number"),
    ],
)
def test_a_bad_call_is_named_and_not_counted(step, context, error, message):
    obs = oo.ObserverList()
    with pytest.raises(error, match=message):
        obs.end_batch(step, None, context)
    assert obs.clock.batch == 0


def test_users_own_events_are_broadcast():
    calls = []

    class Listener(oo.Observer):
        frequency_sample = 2

        def on_sample(self, task, step, image, *, tag):
            calls.append((task, step, image, tag))

    obs = oo.ObserverList(Listener(), oo.Loss())
    for step in range(1, 5):
        obs.broadcast_event("sample", "task", step, "image", tag="t")
    assert calls == [("task", 2, "image", "t"), ("task", 4, "image", "t")]


def test_with_ends_the_run_but_sends_nothing_after_an_exception():
    clean, broken = Recorder(), Recorder()
    with oo.ObserverList(clean) as obs:
        obs.end_batch(1)
    with pytest.raises(ZeroDivisionError), oo.ObserverList(broken) as obs:
        obs.end_batch(1)
        raise ZeroDivisionError
    assert (clean.named("end_train"), broken.named("end_train")) == ([1], [])


def test_a_loop_that_ignores_a_stop_is_warned_once():
    obs = oo.ObserverList(Recorder())
    obs.end_batch(1)
    obs.request_stop("enough")
    obs.end_batch(2)
    assert (obs.should_stop, obs.stop_reason) == (True, "enough")
    with pytest.warns(oo.ObserverWarning, match="should_stop") as caught:
        for step in range(3, 9):
            obs.end_batch(step)
    assert len(caught) == 1


def test_a_stop_waits_for_an_update_and_leaves_the_epoch_open():
    recorder = Recorder()
    obs = oo.ObserverList(recorder)
    for step in range(1, 10):
        if step == 2:
            obs.request_stop("enough")
        obs.end_batch(step, None, {"update": step % 4 == 0})
        if obs.should_stop:
            break
    obs.end_epoch(1)
    obs.end_train()
    assert (obs.clock.batch, obs.clock.epoch, recorder.named("end_epoch")) == (4, 0, [])


def test_no_context_input_or_tensor_is_kept():
    import weakref

    obs = oo.ObserverList(oo.Loss(), oo.Accuracy(), oo.F1(3), oo.AUROC(), oo.Speed())
    for _ in obs.steps(2):
        scores, targets = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, 2, 0])
        obs.record(loss=scores.sum(), predictions=scores, targets=targets)
    references = weakref.ref(scores), weakref.ref(targets)
    del scores, targets
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("context", [None, {"loss": 1}, {"batch_size": 9}, {"targets": [1]}])
@pytest.mark.parametrize(
    "input",
    [None, (0, torch.zeros(3)), [0, torch.zeros(())], (0, [1, 2]), (0, torch.zeros(0), 1), {}],
)
def test_the_tuned_sizing_of_a_batch_agrees_with_the_plain_one(input, context):
    obs = oo.ObserverList()
    obs.end_batch(1, input, context)
    assert obs.clock.samples == describe(input, context)[1]
