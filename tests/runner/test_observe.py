"""What `observe` sends, against what the loop itself computes."""

import gc
import random
import sys
import threading
import weakref
from functools import reduce
from itertools import cycle, islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    DataLoader,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import olympus_obs as oo
from olympus_obs.probes import graph
from olympus_obs.probes import losses as kernels
from olympus_obs.probes.patching import MISSING
from tests.devices import Remote
from tests.runner.loops import dataset, epoch, evaluate, fit, gan, loader, network, sgd, update

approx = pytest.approx
pytestmark = pytest.mark.usefixtures("small_heap")


class Notes(oo.Observer, every={"batch": 1, "epoch": 1}):
    def __init__(self):
        super().__init__()
        self.contexts, self.epochs, self.results = [], [], []

    def on_end_batch(self, task, step, input=None, context=None):
        self.contexts.append({k: v for k, v in context.items() if not torch.is_tensor(v)})

    def on_end_epoch(self, task, epoch, context):
        self.epochs.append(self.observers.clock.global_step)

    def on_measurement(self, task, measurement):
        self.results.append((measurement.global_step, measurement.values))

    def of(self, name):
        return [context[name] for context in self.contexts if name in context]


def observed(train, *observers):
    torch.manual_seed(0)
    obs = oo.ObserverList(notes := Notes(), *observers)
    with oo.observe(obs):
        result = train()
    return obs, notes, result


def test_a_classifier_is_measured_over_all_its_samples():
    model, held_out = network(), dataset(37, seed=1)
    optimizer = sgd(model)

    def train():
        for _ in range(2):
            scores, labels = [], []
            for x, y in loader():
                scores.append(model(x))
                labels.append(y)
                update(optimizer, F.cross_entropy(scores[-1], y))
            evaluate(model, DataLoader(held_out, 16))
        return torch.cat(scores), torch.cat(labels)

    obs, notes, (scores, labels) = observed(train, oo.Loss(), oo.Accuracy(), oo.Speed())
    x, y = held_out.tensors
    values = obs.value()
    assert values["loss"] == approx(F.cross_entropy(scores, labels).item())
    assert values["accuracy"] == approx((scores.argmax(1) == labels).sum().item() / 100)
    assert values["validation_loss"] == approx(F.cross_entropy(model(x), y).item())
    assert values["validation_accuracy"] == approx((model(x).argmax(1) == y).sum().item() / 37)
    assert 0 < values["data_time"] < values["step_time"]
    assert notes.epochs == [step for step, _ in notes.results] == [13, 26]
    assert (obs.clock.samples, obs.run.status, set(notes.of("lr"))) == (200, "complete", {0.05})


def own_count(loss, y, total):
    return loss(reduction="sum") / len(y)


WAYS_TO_ACCUMULATE = {
    "divided": lambda loss, y, total: loss() / 4,
    "multiplied": lambda loss, y, total: 0.25 * loss(),
    "in place": lambda loss, y, total: loss().div_(4),
    "undivided": lambda loss, y, total: loss(),
    "by samples": lambda loss, y, total: loss(reduction="sum") / total,
    "by a tensor": lambda loss, y, total: loss(reduction="sum") / torch.tensor(total),
    "by shares": lambda loss, y, total: loss() * len(y) / total,
    "by its own count": own_count,
    "by both": lambda *args: own_count(*args) / 4,
    "unreduced": lambda loss, y, total: loss(reduction="none").mean() / 4,
}


def accumulate(sent, scaler=None, batches=12, offset=1):
    model, means, group = network(), [], []
    optimizer, scaler = sgd(model), scaler or torch.amp.GradScaler("cpu", enabled=False)
    for index, (x, y) in enumerate(loader(8 * batches)):
        scores = model(x)
        group.append(-scores.log_softmax(1)[range(8), y].mean().item())
        loss = sent(lambda **how: F.cross_entropy(scores, y, **how), y, 32)  # noqa: B023
        scaler.scale(loss).backward()
        if (index + offset) % 4 == 0 or index + 1 == batches:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            means.append(sum(group) / len(group))
            group = []
    return means


@pytest.mark.parametrize("way", WAYS_TO_ACCUMULATE)
def test_an_accumulated_loss_is_the_mean_of_its_batches(way):
    obs, notes, means = observed(lambda: accumulate(WAYS_TO_ACCUMULATE[way]))
    assert notes.of("loss") == approx(means)
    assert (obs.clock.global_step, notes.of("batch_size")) == (3, [32] * 3)


@pytest.mark.parametrize(
    ("way", "offset"), [("divided", 0), ("divided", 1), ("by both", 1), ("by shares", 1)]
)
def test_a_short_group_at_either_end_is_a_mean_too(way, offset):
    _, notes, means = observed(lambda: accumulate(WAYS_TO_ACCUMULATE[way], None, 10, offset))
    assert notes.of("loss") == approx(means)


@pytest.mark.parametrize(
    ("sent", "times"),
    [(lambda loss, *_: loss() / 7, 4 / 7), (lambda loss, *_: loss() / 4 + loss() / 4, 2)],
)
def test_a_loss_that_cannot_be_told_is_not_called_one(sent, times):
    _, notes, means = observed(lambda: accumulate(sent))
    assert notes.of("loss") == []
    assert notes.of("backward_loss") == approx([times * mean for mean in means])


@pytest.mark.parametrize(
    "sent",
    [
        lambda loss, *_: -((-loss()) / 4),
        lambda loss, *_: torch.stack([loss() / 4]).sum(),
        lambda loss, *_: (loss() / 4).nan_to_num(),
        lambda loss, *_: (loss(reduction="none") * torch.full((8,), 1 / 32)).sum(),
        lambda loss, *_: loss(reduction="none") @ torch.full((8,), 1 / 32),
    ],
    ids=["negated", "stacked", "made finite", "weighted", "dot product"],
)
def test_a_hidden_divisor_is_not_taken_for_none(sent):
    _, notes, means = observed(lambda: accumulate(sent))
    assert (notes.of("loss"), notes.of("backward_loss")) == ([], approx(means))


@pytest.mark.parametrize(("other", "count"), [(lambda s, y: s.mean(), 4), (F.cross_entropy, 0)])
def test_an_accuracy_covers_all_updates_of_the_one_optimizer_that_classifies(other, count):
    def train():
        models = network(), network()
        optimizers = list(map(sgd, models))
        for index, batch in enumerate(loader(32)):
            epoch(models[0], optimizers[0], [batch])
            epoch(models[1], optimizers[1], [batch] * (index % 2 == 0), other)

    seen = []
    observed(train, oo.Callback(on_end_batch=lambda *args: seen.extend(args[-1])))
    assert seen.count("predictions") == count


@pytest.mark.parametrize(
    ("parts", "name", "times"),
    [
        (lambda s, y: [F.cross_entropy(s, y), F.cross_entropy(s, y.flip(0))], "loss", 1),
        (lambda s, y: [0.7 * F.cross_entropy(s, y), 0.3 * F.mse_loss(s, s.flip(0))], "loss", 1),
        (lambda s, y: list(map(F.cross_entropy, s.chunk(2), y.chunk(2))), "loss", 1 / 2),
        (lambda s, y: [s.mean(), s.square().mean()], "backward_loss", 1),
    ],
    ids=["terms", "weighted terms", "halves", "unknown"],
)
def test_several_backward_passes_for_one_batch(parts, name, times):
    model, sums = network(), []
    optimizer = sgd(model)

    def train():
        for x, y in loader(32):
            optimizer.zero_grad()
            for loss in (losses := parts(model(x), y)):
                loss.backward(retain_graph=True)
            optimizer.step()
            sums.append(sum(losses).item())

    _, notes, _ = observed(train)
    assert notes.of(name) == approx([times * total for total in sums])


def test_targets_may_be_written_over_before_the_update():
    model, (x, y), buffer = network(), dataset(16).tensors, torch.zeros(8, dtype=torch.long)
    optimizer = sgd(model, 0.0)

    def train():
        for inputs, labels in zip(x.chunk(2), y.chunk(2), strict=True):
            F.cross_entropy(model(inputs), buffer.copy_(labels)).backward()
        optimizer.step()

    obs, _, _ = observed(train, oo.Accuracy())
    assert obs.value()["accuracy"] == (model(x).argmax(1) == y).sum().item() / 16


def test_samples_are_counted_where_optimizers_take_turns_with_no_loader():
    def train():
        models = network(), network()
        optimizers = list(map(sgd, models))
        for _ in range(3):
            for model, optimizer in zip(models, optimizers, strict=True):
                epoch(model, optimizer, [dataset(8).tensors])

    assert observed(train)[1].of("batch_size") == [8] * 3


def test_real_and_fake_samples_add_up_with_no_loader():
    def train():
        models, sums, (x, y) = (network(), network()), [], dataset(8).tensors
        optimizers = list(map(sgd, models))
        for _ in range(3):
            for loss in (losses := [F.cross_entropy(models[0](each), y) for each in (x, -x)]):
                loss.backward()
            optimizers[0].step()
            optimizers[0].zero_grad()
            sums.append(sum(losses).item())
            epoch(models[1], optimizers[1], [(x, y)])
        return sums

    _, notes, sums = observed(train)
    assert notes.of("loss_0") == approx(sums)


def test_a_scaler_is_seen_through_and_a_skipped_step_is_no_update():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100)

    def sent(loss, *_):
        value = loss()
        value.register_hook(lambda gradient: gradient * 1e9)
        return value / 4

    obs, notes, means = observed(lambda: accumulate(sent, scaler))
    assert notes.of("loss") == approx(means)
    assert obs.clock.global_step == 2


@pytest.mark.parametrize("steps_of_critic", [1, 3])
def test_optimizers_that_take_turns_make_one_step(steps_of_critic):
    obs, notes, (critic, generator) = observed(lambda: gan(steps_of_critic, epochs=2))
    assert (notes.of("loss"), notes.epochs, obs.clock.samples) == ([], [12, 24], 192)
    assert (notes.of("loss_0"), notes.of("loss_1")) == (approx(critic), approx(generator))


@pytest.mark.parametrize("shared", [True, False])
def test_two_optimizers_that_step_together(shared):
    def train():
        models, losses = (network(), network()), []
        optimizers = list(map(sgd, models))
        for x, y in loader(160):
            own = [F.cross_entropy(model(x), y) for model in models]
            for loss in [sum(own)] if shared else own:
                loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append([loss.item() for loss in own])
        return losses

    _, notes, losses = observed(train)
    if shared:
        assert notes.of("loss") == approx(list(map(sum, losses)))
    else:
        assert list(zip(notes.of("loss_0"), notes.of("loss_1"), strict=True)) == list(
            map(tuple, losses)
        )


def without_optimizer():
    weight, losses = torch.zeros(6, 3, requires_grad=True), []
    for x, y in loader():
        (loss := F.cross_entropy(x @ weight, y)).backward()
        weight.data -= 0.1 * weight.grad
        weight.grad = None
        losses.append(loss.item())
    return losses


def with_closure():
    model = network()
    optimizer, (x, y) = torch.optim.LBFGS(model.parameters(), max_iter=3), dataset().tensors

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(3)]


def with_a_subclass():
    class Mine(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    sgd(model := network())
    return epoch(model, Mine(model.parameters()), loader())


def with_an_attack(set_to_none=True):
    model, losses = network(), []
    optimizer = sgd(model)
    for x, y in loader():
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        optimizer.zero_grad(set_to_none)
        (loss := F.cross_entropy(model(x.detach() + x.grad.sign()), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def with_an_attack_that_spares_the_weights(freezes):
    model, losses = network(), []
    optimizer = sgd(model)
    for x, y in loader():
        model.requires_grad_(not freezes)
        for _ in range(20):
            F.cross_entropy(model(x.requires_grad_()), y).backward(inputs=None if freezes else x)
            x = x.detach() + 0.01 * x.grad.sign()
        model.requires_grad_(True)
        losses += epoch(model, optimizer, [(x, y)])
    return losses


def sharpness_aware():
    model, losses = network(), []
    optimizer = sgd(model)
    for x, y in loader():
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.01 * parameter.grad
        losses += epoch(model, optimizer, [(x, y)])
    return losses


def with_checkpoints(reentrant=True):
    model = network()

    def loss(x, y):
        return F.cross_entropy(model(x), y)

    optimizer = sgd(model)
    return [
        update(optimizer, checkpoint(loss, x.requires_grad_(), y, use_reentrant=reentrant))
        for x, y in loader()
    ]


def in_two_folds():
    first, second = network(), network()
    return [*fit(first, epochs=1)[0], *fit(second, epochs=1)[0]]


def with_a_monitor():
    model, losses = network(), []
    optimizer = sgd(model)
    for x, y in loader():
        losses.append(update(optimizer, F.cross_entropy(scores := model(x), y)))
        F.cross_entropy(scores.detach(), y, reduction="none")
    return losses


@pytest.mark.parametrize(
    "train",
    [
        without_optimizer,
        with_closure,
        with_a_subclass,
        with_an_attack,
        lambda: with_an_attack(set_to_none=False),
        lambda: with_an_attack_that_spares_the_weights(freezes=True),
        lambda: with_an_attack_that_spares_the_weights(freezes=False),
        sharpness_aware,
        with_checkpoints,
        lambda: with_checkpoints(reentrant=False),
        in_two_folds,
        with_a_monitor,
    ],
)
def test_each_update_is_one_batch_with_its_loss(train):
    obs, notes, losses = observed(train)
    assert (obs.clock.global_step, notes.of("loss"), notes.results) == (
        len(losses),
        approx(losses),
        [],
    )


def test_a_batch_whose_first_gradients_are_thrown_away_counts_once():
    assert observed(with_an_attack)[0].clock.samples == 100


def test_padded_sequences_are_weighed_by_their_tokens():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    tokens, labels = torch.randint(5, (2, 10, 7))
    labels[torch.rand(10, 7) < torch.linspace(0, 0.8, 10)[:, None]] = 0
    batches = DataLoader(TensorDataset(tokens, labels), 3)

    def loss_fn(scores, y):
        return F.cross_entropy(scores.view(-1, 5), y.view(-1), ignore_index=0)

    obs, _, _ = observed(
        lambda: epoch(model, sgd(model, 0.0), batches, loss_fn), oo.Loss(), oo.Accuracy()
    )
    right = (model(tokens).argmax(2) == labels)[labels != 0]
    expected = {
        "loss": loss_fn(model(tokens), labels).item(),
        "accuracy": right.float().mean().item(),
    }
    assert obs.value() == approx(expected)
    assert (obs.clock.samples, obs.clock.tokens) == (10, len(right))


def read_ahead(batches):
    """As Accelerate does, to know the last batch."""
    batches = iter(batches)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def endless(size):
    batches = loader(size, seed=1)
    while True:
        yield from batches


@pytest.mark.parametrize(
    ("batches", "ends"),
    [
        (lambda: read_ahead(loader()), [13, 26]),
        (lambda: islice(loader(), 5), [5, 10]),
        (lambda: (a for a, _ in zip(loader(), loader(24, seed=1), strict=False)), [3, 6]),
        (lambda: (a for a, _ in zip(loader(), endless(16), strict=False)), [13, 26]),
        (lambda: (a for a, _ in zip(loader(), endless(104), strict=False)), [13, 26]),
        (lambda: (a for a in loader() if next(iter(loader(seed=1)))), [13, 26]),
        (lambda: (a for a, _ in zip(loader(), cycle(loader(16, seed=1)), strict=False)), [13, 26]),
        (lambda: (next(iter(loader(shuffle=True))) for _ in range(4)), []),
        (lambda: [dataset().tensors] * 3, []),
    ],
)
def test_epochs_are_passes_over_the_loader_that_feeds_training(batches, ends):
    model = network()
    optimizer = sgd(model)
    _, notes, _ = observed(lambda: [epoch(model, optimizer, batches()) for _ in range(2)])
    assert notes.epochs == ends


@pytest.mark.parametrize("at", ["training", "held out"])
@pytest.mark.parametrize("when", ["kept from the start", "each epoch", "each step"])
def test_a_batch_that_is_only_looked_at_is_no_training(at, when):
    model, loaders = network(), {"training": loader(), "held out": loader(40, 20, seed=1)}
    optimizer = sgd(model)

    def train():
        if when == "kept from the start":
            next(kept := iter(loaders[at]))  # noqa: F841
        for _ in range(2):
            for batch in loaders["training"]:
                epoch(model, optimizer, [batch])
                if when == "each step":
                    next(iter(loaders[at]))
            evaluate(model, loaders["held out"])
            if when == "each epoch":
                next(iter(loaders[at]))

    _, notes, _ = observed(train)
    assert (notes.epochs, notes.of("batch_size")) == ([13, 26], ([8] * 12 + [4]) * 2)
    assert ["validation_loss" in values for _, values in notes.results] == [True, True]


def test_an_evaluation_may_take_one_batch_at_a_time():
    model = network()
    optimizer = sgd(model)

    def train():
        held_out, losses = iter(loader(seed=1)), []
        for batch in loader(24):
            epoch(model, optimizer, [batch])
            losses += evaluate(model, [next(held_out)])
        return losses

    _, notes, losses = observed(train)
    assert [values["validation_loss"] for _, values in notes.results] == approx(losses)


def test_training_with_no_backward_pass_is_no_evaluation():
    model = nn.Linear(6, 3, bias=False)
    optimizer = sgd(model)

    def train():
        for x, y in loader():
            (model.weight.grad,) = torch.autograd.grad(F.cross_entropy(model(x), y), model.weight)
            optimizer.step()

    _, notes, _ = observed(train)
    assert (notes.epochs, notes.results, notes.of("loss")) == ([13], [], [])


def test_a_loss_with_several_cross_entropies_has_no_accuracy():
    def loss_fn(scores, y):
        heads = torch.stack([F.cross_entropy(scores * times, y) for times in (1, 2)])
        return heads.mean() + F.cross_entropy(scores, y * 0)

    seen = []
    note = oo.Callback(on_end_batch=lambda task, step, input, context: seen.extend(context))
    observed(lambda: fit(network(), epochs=1, loss_fn=loss_fn), note)
    assert "loss" in seen and "predictions" not in seen


def by(sampler):
    return lambda data: DataLoader(data, 8, sampler=sampler)


def part(*parts):
    return lambda data: DataLoader(reduce(Subset, parts, data), 8)


@pytest.mark.parametrize(
    ("training", "evaluated", "name"),
    [
        (part(), part(range(20)), "evaluation"),
        (part(), by(SubsetRandomSampler(range(20))), "evaluation"),
        (by(WeightedRandomSampler([1] * 60, 40)), part(), "evaluation"),
        (part(range(40)), part(), "evaluation"),
        (part(range(40)), part(range(40)), "evaluation"),
        (part(range(40)), part(range(40), range(10)), "evaluation"),
        (part(range(30)), part(range(30, 60)), "validation"),
        (by(list(range(30))), by(list(range(30, 60))), "validation"),
    ],
)
def test_no_part_of_the_training_data_is_called_validation(training, evaluated, name):
    model, data = network(), dataset(60)

    def train():
        epoch(model, sgd(model), training(data))
        evaluate(model, evaluated(data))

    ((_, values),) = observed(train)[1].results
    assert list(values) == [f"{name}_loss", f"{name}_accuracy"]


@pytest.mark.parametrize("masked", [False, True])
def test_an_unreduced_evaluation_counts_unless_training_masks_it(masked):
    model, held_out = network(), dataset(21, seed=1)

    def loss_fn(scores, y):
        each = F.cross_entropy(scores, y, reduction="none")
        return (each * (y != 0)).sum() / (y != 0).sum() if masked else each.mean()

    def train():
        epoch(model, sgd(model), loader(), loss_fn)
        with torch.no_grad():
            for x, y in DataLoader(held_out, 8):
                loss_fn(model(x), y)

    results = [values["validation_loss"] for _, values in observed(train)[1].results]
    assert results == ([] if masked else approx(evaluate(model, [held_out.tensors])))


def test_evaluations_are_named_for_what_is_known_of_their_data():
    model, whole, test = network(), dataset(60), dataset(21, seed=2)
    optimizer = sgd(model)
    training, held_out = (
        DataLoader(whole, 8, sampler=SubsetRandomSampler(part))
        for part in (range(40), range(40, 60))
    )

    def train():
        evaluate(model, islice(held_out, 1))  # A trial run.
        evaluate(model, held_out)
        epoch(model, optimizer, training)
        evaluate(model, read_ahead(DataLoader(test, 8)))
        evaluate(model, training)
        evaluate(model, held_out)
        evaluate(model, [test.tensors])

    _, notes, _ = observed(train)
    names = [(step, next(iter(values))) for step, values in notes.results]
    order = ["validation2_loss", "evaluation_loss", "validation_loss", "evaluation2_loss"]
    assert names == [(0, "validation_loss"), *((5, name) for name in order)]
    assert notes.results[1][1]["validation2_loss"] == approx(evaluate(model, [test.tensors])[0])


@pytest.mark.parametrize("with_graph", [False, True])
@pytest.mark.parametrize(("penalty", "name"), [(0, "validation_loss"), (1, "validation_mse_loss")])
def test_a_summed_evaluation_is_for_a_sample_where_the_training_loss_is(penalty, name, with_graph):
    model, held_out = network(outputs=6), loader(21, seed=1)
    optimizer = sgd(model)

    def train():
        for x, _ in loader():
            loss = F.mse_loss(model(x), x, reduction="sum")
            update(optimizer, (loss + model[0].weight.norm() if penalty else loss) / len(x))
        with torch.set_grad_enabled(with_graph):
            return sum(F.mse_loss(model(x), x, reduction="sum").item() for x, _ in held_out)

    _, notes, total = observed(train)
    assert notes.results == [(13, {name: approx(total / 21)})]


def test_our_own_validation_and_other_threads_are_not_the_loop():
    model = network()
    validation = oo.Validation(loader(seed=1), loss_fn=F.cross_entropy, model=model, name="ours")

    def train():
        thread = threading.Thread(target=fit, args=(network(),))
        thread.start()
        thread.join()
        return fit(model, epochs=2)

    obs, notes, _ = observed(train, validation)
    assert obs.clock.global_step == 26
    assert [sorted(values) for _, values in notes.results] == [["ours_accuracy", "ours_loss"]] * 2


def test_a_hook_in_one_thread_hides_nothing_of_another():
    steps = []

    def train():
        steps.append(observed(lambda: fit(network(), epochs=1))[0].clock.global_step)

    def wait_for_it(*_):
        (thread := threading.Thread(target=train)).start()
        thread.join()

    oo.ObserverList(oo.Callback(on_start_train=wait_for_it)).start_train()
    assert steps == [13]


FUNCTIONS = (type(fit), type(len), classmethod)


def patched():
    owners = [torch, torch.autograd, torch.distributed, torch._C._nn, F, torch.amp.GradScaler]
    owners += [DataLoader, torch.utils.data.dataloader._BaseDataLoaderIter]
    modules = sys.modules["torch.optim.optimizer"], sys.modules["torch.nn.modules.module"]
    return [
        each for owner in owners for each in vars(owner).values() if type(each) in FUNCTIONS
    ] + [
        len(hooks)
        for module in modules
        for name, hooks in vars(module).items()
        if name.startswith("_global_") and isinstance(hooks, dict)
    ]


def test_weights_and_random_streams_are_untouched_and_so_is_torch_afterwards():
    def train():
        random.seed(0)
        torch.manual_seed(0)
        model = network(nn.BatchNorm1d(8), nn.Dropout())
        fit(model)
        evaluate(model.eval(), loader(seed=1))
        return [t.tolist() for t in (*model.state_dict().values(), torch.rand(2))], random.random()

    before = patched()
    assert observed(train, oo.Loss(), oo.Accuracy(), oo.Health(), oo.Gradients())[2] == train()
    obs = oo.ObserverList(oo.Health(), oo.Gradients())
    with pytest.raises(ZeroDivisionError), oo.observe(obs):
        assert patched() != before
        fit(network(), loss_fn=lambda *_: 1 / 0)
    assert (patched(), obs.run.status) == (before, "failed")


def test_no_batch_graph_or_model_is_kept():
    def train():
        model, kept = network(), []
        optimizer = sgd(model)
        for x, y in loader():
            scores = model(x)
            update(optimizer, loss := F.cross_entropy(scores, y))
            kept += [weakref.ref(t.untyped_storage()) for t in (x, y, scores, loss)]
        kept.append(weakref.ref(model))
        F.cross_entropy(scores := model(x), y)  # It never gets a backward pass.
        kept.append(weakref.ref(scores.untyped_storage()))
        del x, y, scores, loss, model, optimizer
        return [index for index, each in enumerate(kept) if each() is not None]

    gc.disable()
    try:
        assert observed(train, oo.Loss(), oo.Accuracy(), oo.Health())[2] == []
    finally:
        gc.enable()


def test_compiling_is_the_same_with_the_taps_or_without():
    def train():
        torch.manual_seed(0)
        torch._dynamo.reset()
        graphs, model = [], network(nn.Dropout())
        optimizer = sgd(model)

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        def step(x, y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            return loss

        losses = [step(x, y).item() for x, y in loader(40)]
        frames = torch._dynamo.utils.counters.pop("frames")["total"]
        return losses, [len(graph.graph.nodes) for graph in graphs], frames

    train()  # The first compilation in a process has frames of its own, from late imports.
    _, notes, result = observed(train, oo.Health())
    *bare, frames = train()
    assert list(result[:2]) == bare and result[2] <= frames
    assert notes.of("loss") == result[0]


class Scored(nn.Module):
    def forward(self, x, y):
        x = F.dropout(x, 0.1, self.training)
        return F.cross_entropy(x, y) + F.binary_cross_entropy_with_logits(x, x.sigmoid())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_and_function_transforms_work():
    def train():
        x, y = dataset(4).tensors
        torch.func.vmap(torch.func.grad(F.cross_entropy))(x[:, None], y[:, None])
        return fit(network(), epochs=1, loss_fn=torch.jit.script(Scored()))[0]

    _, notes, losses = observed(train)
    assert (notes.of("loss"), notes.results) == (losses, [])


def test_a_device_is_read_only_for_a_row(device_waits):
    model = network()
    optimizer = sgd(model)

    def train():
        before = Remote.reads
        for x, y in loader():
            optimizer.zero_grad()
            F.cross_entropy(model(x.as_subclass(Remote)), y.as_subclass(Remote)).backward()
            optimizer.step()
            assert (Remote.reads, device_waits) == (before, [])

    obs, _, _ = observed(train, oo.Loss(), oo.Accuracy(), oo.Health())
    assert 0 < obs.value()["loss"] < 2


def test_a_name_that_torch_lacks_loses_its_value_and_says_so(monkeypatch, request):
    missing = kernels.KERNELS[0]._replace(attribute="renamed")
    monkeypatch.setattr(kernels, "KERNELS", (missing,))
    request.addfinalizer(MISSING.clear)
    with pytest.warns(oo.ObserverWarning, match="hides renamed"):
        _, notes, losses = observed(lambda: fit(network(), epochs=1))
    assert notes.of("loss") == losses[0]


def test_a_fault_of_ours_is_said_once_and_the_loop_goes_on(monkeypatch):
    monkeypatch.setattr(graph, "_scaled_input", None)
    with pytest.warns(oo.ObserverWarning, match="The loop goes on") as caught:
        _, _, means = observed(lambda: accumulate(WAYS_TO_ACCUMULATE["divided"]))
    assert (len(means), len(caught)) == (3, 1)


def test_an_observers_error_reaches_the_loop():
    failing = oo.Callback(on_end_batch=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        observed(lambda: fit(network()), failing)


def test_misuse_is_named():
    with pytest.raises(TypeError, match="needs an ObserverList, not a Loss"):
        oo.observe(oo.Loss())
    with pytest.warns(oo.ObserverWarning, match="saw no training"):
        observed(lambda: None)
    obs = oo.ObserverList()
    obs.start_train()
    with pytest.raises(RuntimeError, match="count twice"), oo.observe(obs):
        pass


def test_a_split_is_known_by_its_tensors_and_never_by_a_freed_address():
    class Rows(list):
        pass

    def train(loader_of):
        fit(model := network(), epochs=1, batches=loader_of(0))
        for seed in (1, 0):
            evaluate(model, loader_of(seed))

    def names(loader_of):
        return [next(iter(values)) for _, values in observed(lambda: train(loader_of))[1].results]

    assert names(lambda seed: loader(seed=seed)) == ["validation_loss", "evaluation_loss"]
    assert names(lambda seed: DataLoader(Rows(dataset(seed=seed)), 8))[0] == "validation_loss"
