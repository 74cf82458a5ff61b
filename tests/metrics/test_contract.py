"""What holds for every metric."""

import json

import numpy as np
import pytest
import torch

import olympus_obs as oo
from tests.metrics import built_ins
from tests.support import feed, through_a_file, value_of


@pytest.fixture(params=built_ins.ALL)
def case(request):
    batches = built_ins.batches(6, request.param in built_ins.REGRESSING)
    return built_ins.ALL[request.param], list(batches)


def assert_close(values, expected):
    assert list(values) == list(expected) != []
    assert all(np.allclose(values[name], expected[name], 1e-6, 0) for name in values)


def test_no_value_before_data_and_plain_repeatable_values_after(case):
    make, batches = case
    obs = oo.ObserverList(make())
    assert obs.value() == make().value() == {}
    for batch in batches:
        read = feed(obs, batch).value()
    assert (
        read == obs.value() == json.loads(json.dumps(obs[0].value())) == value_of(make(), *batches)
    )


@pytest.mark.parametrize("cut", range(7))
def test_a_resume_gives_the_same_bits(case, cut):
    make, batches = case
    first, second = feed(oo.ObserverList(make()), *batches[:cut]), oo.ObserverList(make())
    state = first.state_dict()
    feed(first, *batches[cut:])
    second.load_state_dict(through_a_file(state))
    assert feed(second, *batches[cut:]).value() == first.value() == value_of(make(), *batches)


def test_an_epoch_holds_until_the_next_has_a_batch(case):
    make, batches = case
    obs = feed(oo.ObserverList(make()), *batches[:4])
    obs.end_epoch(1)
    assert obs.value() == value_of(make(), *batches[:4])
    assert feed(obs, *batches[4:]).value() == value_of(make(), *batches[4:])


def test_single_batches_merge_to_the_whole(case):
    make, batches = case
    obs = oo.ObserverList(make())
    for step in obs.steps(6):
        obs.record(**batches[step - 1])
    assert_close(obs.value(), value_of(make(), *batches))


def test_inputs_are_neither_changed_nor_kept(case):
    make, batches = case
    obs = oo.ObserverList(make())
    for batch in batches:
        buffers = {key: tensor.clone() for key, tensor in batch.items()}
        feed(obs, buffers)
        assert all(torch.equal(buffers[key], batch[key]) for key in batch)
        for buffer in buffers.values():
            buffer.zero_()
    assert obs.value() == value_of(make(), *batches)


def test_it_works_inside_validation_again_and_again(case):
    make, batches = case
    loader = batches[:2]
    validation = oo.Validation(loader, make(), step=lambda batch: batch | {"batch_size": 7})
    oo.ObserverList(validation).start_train()
    validation.run()
    loader[:] = batches
    expected = value_of(make(), *(batch | {"batch_size": 7} for batch in batches))
    assert validation.run() == {f"validation_{name}": value for name, value in expected.items()}


def test_a_new_trial_starts_clean(case):
    make, batches = case
    obs = oo.ObserverList(make())
    obs.new_trial({}, "first")
    feed(obs, *batches[:4]).end_trial()
    obs.new_trial({}, "second")
    assert obs.value() == {}
    assert feed(obs, *batches[4:]).value() == value_of(make(), *batches[4:])


@pytest.mark.parametrize("name", built_ins.WRAPPED)
def test_wrap_gives_what_the_library_gives(name):
    own = built_ins.WRAPPED[name]().metric
    batches = list(built_ins.batches(5))
    for batch in batches:
        own.update(batch["predictions"], batch["targets"])
    assert list(value_of(built_ins.WRAPPED[name](), *batches).values()) == [own.compute().item()]


def test_wrap_takes_collections_other_keys_and_states_that_only_stack():
    import torchmetrics

    collection = torchmetrics.MetricCollection(
        {"pearson": torchmetrics.PearsonCorrCoef(), "mse": torchmetrics.MeanSquaredError()}
    )
    x, y = torch.randn(2, 30)
    obs = oo.ObserverList(
        oo.Wrap(collection, "fit"), oo.Wrap(torchmetrics.MaxMetric(), "most", keys=["targets"])
    )
    for step in obs.steps(3):
        obs.record(predictions=x.split(10)[step - 1], targets=y.split(10)[step - 1])
    expected = {"fit_mse": ((x - y) ** 2).mean().item(), "fit_pearson": np.corrcoef(x, y)[0, 1]}
    assert obs.value() == pytest.approx(expected | {"most": y.max().item()}, abs=1e-5)
    with pytest.raises(TypeError, match="torchmetrics or torcheval"):
        oo.Wrap(len, "length")
