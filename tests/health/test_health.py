"""`Health` as a member of a list: under the wrappers, across a resume, and on several ranks."""

import copy
import json
import math
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import olympus_obs as oo
from tests.ranks import on_ranks
from tests.runner.loops import dataset, epoch, evaluate, loader, network, sgd, update

pytestmark = pytest.mark.usefixtures("small_heap")
BACKWARD = torch.autograd.backward


def uncleared(obs, model, optimizer, epochs=2):
    for _ in obs.epochs(epochs):
        for x, y in obs.batches(loader()):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def test_under_the_wrappers_a_finding_is_stored_and_not_repeated_after_a_resume(tmp_path, capsys):
    def run(epochs):
        optimizer = sgd(model := network(), 0.001)
        objects = {"model": model, "optimizer": optimizer}
        obs = oo.ObserverList(oo.Health(), oo.Logger(tmp_path), oo.Checkpointer(tmp_path, objects))
        uncleared(obs, model, optimizer, epochs)
        return obs

    with pytest.warns(oo.ObserverWarning, match="^gradients-not-cleared: Step 3") as caught:
        run(1)
    assert [each.filename for each in caught] == [__file__]
    obs = run(2)
    assert (obs.clock.global_step, torch.autograd.backward) == (26, BACKWARD)
    (finding,) = json.loads((tmp_path / "run.json").read_text())["findings"]
    assert [finding] == obs[0].findings == copy.deepcopy(obs[0].findings)
    assert (finding["code"], finding["global_step"]) == ("gradients-not-cleared", 3)
    obs.report()
    assert "gradients-not-cleared" in capsys.readouterr().out


@pytest.mark.parametrize("stop", [11, 13, 24])
@pytest.mark.parametrize("from_a_file", [False, True])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_sound_loop_that_is_interrupted_gets_no_finding(tmp_path, stop, from_a_file):
    def build():
        scheduler = StepLR(optimizer := sgd(model := network(nn.Dropout())), 1)
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        checkpointer = oo.Checkpointer(tmp_path, objects).every(global_step=stop)
        health = oo.Health(ignore=["data-bound"], strict=True)
        return oo.ObserverList(health, checkpointer), loader(shuffle=True), *objects.values()

    def train(obs, data, model, optimizer, scheduler, stop=None):
        for _ in obs.epochs(5):
            for x, y in obs.batches(data):
                if obs.clock.global_step == stop:
                    raise KeyboardInterrupt
                update(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()

    with pytest.raises(KeyboardInterrupt):
        train(*(parts := build()), stop)
    train(*(parts := build() if from_a_file else parts))
    assert parts[0].clock.global_step == 65 and parts[0][0].findings == []


def test_it_changes_no_number_and_keeps_no_batch_or_graph():
    def train(*observers):
        torch.manual_seed(0)
        optimizer = sgd(model := network(nn.BatchNorm1d(8), nn.Dropout()))
        obs, earlier = oo.ObserverList(*observers), []
        for _ in obs.epochs(3):
            for x, y in obs.batches(loader(shuffle=True)):
                assert all(reference() is None for reference in earlier)
                update(optimizer, loss := F.cross_entropy(scores := model(x), y))
                earlier = list(map(weakref.ref, (x, y, scores, loss)))
                del x, y, scores, loss
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, train(oo.Health(ignore=["data-bound"]), oo.Gradients()), train()))


def test_strict_raises_and_ignore_is_silent():
    optimizer = sgd(model := network(), 0.001)
    with pytest.raises(RuntimeError, match=r"^gradients-not-cleared"):
        uncleared(oo.ObserverList(oo.Health(strict=True)), model, optimizer)
    assert torch.autograd.backward is BACKWARD
    uncleared(oo.ObserverList(oo.Health(ignore=["gradients-not-cleared"])), model, optimizer)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match=r"no finding 'no_update'.*no-update"):
        oo.Health(ignore=["no_update"])
    with pytest.raises(TypeError, match="ignore"):
        oo.Health(ignore=True)
    with pytest.raises(TypeError, match="strict"):
        oo.Health(strict="no")


def test_a_list_that_is_dropped_in_mid_run_takes_its_probes_with_it():
    obs = oo.ObserverList(oo.Health())
    obs.start_train()
    assert torch.autograd.backward is not BACKWARD
    del obs
    assert torch.autograd.backward is BACKWARD


def test_our_own_passes_are_not_the_loops():
    optimizer = sgd(model := network(nn.BatchNorm1d(8), nn.Dropout()))
    sampled = oo.Evaluate(lambda: {"sampled": sum(evaluate(model.train(), loader(seed=1)))})
    validation = oo.Validation(loader(seed=1), loss_fn=F.cross_entropy)
    obs = oo.ObserverList(oo.Health(), validation, sampled, task=model)
    for _ in obs.epochs(3):
        epoch(model, optimizer, obs.batches(loader(shuffle=True)))
    assert obs["Health"].findings == [] and {"sampled", "validation_loss"} <= obs.value().keys()


@pytest.mark.parametrize(
    ("waits", "batches", "found_at"),
    [
        (lambda index: 0.05, 60, 41),
        (lambda index: 0.05, 10, 10),
        (lambda index: 0.2 * (index % 4 == 0), 60, 41),
        (lambda index: 0.005, 60, None),
        (lambda index: 9.0 * (index in (0, 30)), 60, None),
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_data_bound(timer, waits, batches, found_at, wrapped):
    class Slow(Dataset):
        def __len__(self):
            return batches

        def __getitem__(self, index):
            timer.advance(waits(index))
            return torch.randn(6), index % 3

    def loss_fn(scores, y):
        timer.advance(0.01)
        return F.cross_entropy(scores, y)

    optimizer, data = sgd(model := network(), 0.001), DataLoader(Slow())
    obs = oo.ObserverList(oo.Health(), timer=timer)
    with warnings.catch_warnings(action="ignore"), obs if wrapped else oo.observe(obs):
        epoch(model, optimizer, obs.batches(data) if wrapped else data, loss_fn)
    found = [(finding.code, finding.global_step) for finding in obs[0].findings]
    assert found == [("data-bound", found_at)] * bool(found_at)


def train_on_a_rank(rank, way):
    torch.manual_seed(rank if way == "unwrapped, from other weights" else 0)
    data, plain = dataset(200), network()
    sampler = DistributedSampler(data, shuffle=False)
    model = plain if way.startswith("unwrapped") else DistributedDataParallel(plain)
    optimizer = sgd(plain, 0.05 * (1 + rank * (way == "other rates")))
    obs = oo.ObserverList(oo.Health(ignore=["data-bound"]), oo.Loss(), distributed=True)
    with warnings.catch_warnings(action="ignore"), oo.observe(obs):
        for _ in range(2):
            losses = []
            for x, y in DataLoader(data, 4, sampler=sampler):
                loss = F.cross_entropy((plain if way == "bypassed" else model)(x), y)
                losses.append(update(optimizer, loss + math.inf if way == "inf" and rank else loss))
            sharded = evaluate(plain, DataLoader(dataset(10, seed=2 + rank), 10))
        alone = rank or evaluate(plain, DataLoader(dataset(7, seed=5), 7))
    return [finding.code for finding in obs["Health"].findings], obs.value(), losses, sharded, alone


def all_ways(rank, ways):
    return {way: train_on_a_rank(rank, way) for way in ways}


def test_on_two_ranks():
    wrong = ["unwrapped", "unwrapped, from other weights", "bypassed", "other rates"]
    first, second = on_ranks(2, all_ways, ["sound", "inf", *wrong])
    codes = {"sound": [], "inf": ["not-finite"]} | {way: ["ranks-diverged"] for way in wrong}
    assert {way: result[0] for way, result in first.items()} == codes
    (_, values, losses, sharded, alone), other = first["sound"], second["sound"]
    assert values["loss"] == pytest.approx(sum(losses + other[2]) / 50)
    assert values["validation_loss"] == pytest.approx((sharded[0] + other[3][0]) / 2)
    assert values["validation2_loss"] == pytest.approx(alone[0])
