"""What `observe` makes of evaluations, and of loops whose losses are easy to weigh wrongly."""

import copy
import gc
import itertools
import sys
import weakref

import pandas
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    TensorDataset,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import olympus_obs as oo
from tests.devices import Remote
from tests.ranks import on_ranks
from tests.runner.loops import dataset, epoch, evaluate, fit, loader, network, sgd, update
from tests.runner.test_observe import observed

approx = pytest.approx
pytestmark = pytest.mark.usefixtures("small_heap")


class Noisy(Dataset):
    def __init__(self, x, y, noise=0.0, start=0, length=None):
        self.x, self.y, self.noise = x, y, noise
        self.start, self.length = start, length or len(x)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        index += self.start
        return self.x[index] + self.noise * torch.randn(6), self.y[index]


class Transformed(Dataset):
    def __init__(self, data, transform=torch.clone, item=lambda data, index: data[index]):
        self.data, self.transform, self.item = data, transform, item

    def __len__(self):
        return 32

    def __getitem__(self, index):
        x, y = self.item(self.data, index)
        return self.transform(x), y


def of_columns(table, index):
    return X[int(table["row"][index])], Y[int(table["row"][index])]


X, Y = (WHOLE := dataset(96)).tensors
FIRST, SECOND, NOISY = Subset(WHOLE, range(32)), Subset(WHOLE, range(32, 64)), torch.randn_like
COLUMNS = {"row": torch.arange(32)}
TABLE = pandas.DataFrame(COLUMNS)


@pytest.mark.parametrize(
    ("training", "evaluated", "name"),
    [
        (Noisy(X, Y, 0.1), Noisy(X.clone(), Y.clone()), "evaluation"),
        (Noisy(X, Y), TensorDataset(X[::4].clone(), Y[::4]), "evaluation"),
        (ConcatDataset([dataset(32), dataset(32, 1)]), dataset(32, 1), "evaluation"),
        (Noisy(X, Y, 0.1, 0, 64), Noisy(X, Y, 0, 64, 32), "validation"),
        (Noisy(X[:48], Y[:48]), Noisy(X[48:], Y[48:]), "validation"),
        (Transformed(FIRST, NOISY), FIRST, "evaluation"),
        (Transformed(FIRST, NOISY), Transformed(SECOND), "validation"),
        (FIRST, ConcatDataset([dataset(400, 1), FIRST]), "evaluation"),
        (ConcatDataset([dataset(8, 1), FIRST]), SECOND, "validation"),
        *(
            (Transformed(each, NOISY, of_columns), Transformed(each, item=of_columns), "evaluation")
            for each in (COLUMNS, TABLE)
        ),
    ],
)
def test_training_data_is_known_by_its_arrays_or_its_rows(training, evaluated, name):
    model = network()

    def train():
        epoch(model, sgd(model), DataLoader(training, 8, shuffle=True))
        evaluate(model, DataLoader(evaluated, 8))

    ((_, values),) = observed(train)[1].results
    assert next(iter(values)) == f"{name}_loss"


def test_an_average_that_is_evaluated_first_does_not_take_the_models_name():
    average, held_out = copy.deepcopy(model := network()), loader(8, seed=1)

    def train():
        fit(model, epochs=1)
        return evaluate(average, held_out) + evaluate(model, held_out)

    obs, _, (of_average, of_model) = observed(train)
    assert obs.value()["validation_loss"] == approx(of_model)
    assert obs.value()["validation_model2_loss"] == approx(of_average)


def names_of(train):
    return [[*values][-1].removesuffix("_accuracy") for _, values in observed(train)[1].results]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compiles_both", [False, True])
def test_an_average_is_told_from_a_compiled_model_and_nothing_compiles_anew(compiles_both):
    graphs, held_out = [], loader(8, seed=1)

    def compiled(module):
        return torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    def train():
        torch.compiler.reset()
        average = copy.deepcopy(model := network())
        model, average = compiled(model), compiled(average) if compiles_both else average
        for _ in range(2):
            epoch(model, sgd(model), loader(16))
            evaluate(average, held_out), evaluate(model, held_out)

    train()
    usual = len(graphs)
    assert sorted(names_of(train)) == ["validation"] * 2 + ["validation_model2"] * 2
    assert (len(graphs), sys.getprofile()) == (2 * usual, None)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_average_that_is_evaluated_alone_never_has_the_plain_name(in_place):
    average, held_out = copy.deepcopy(model := network()), loader(8, seed=1)

    def swap():
        for mine, theirs in zip(model.parameters(), average.parameters(), strict=True):
            kept = mine.data.clone()
            mine.data.copy_(theirs.data), theirs.data.copy_(kept)

    def train():
        optimizer = sgd(model)
        for number in range(3):
            epoch(model, optimizer, loader(16))
            in_place and swap()
            evaluate(model if in_place else average, held_out)
            in_place and swap()
            number == 1 and evaluate(model, held_out)

    assert sorted(names_of(train)) == ["validation", *["validation_model2"] * 3]


def test_an_average_that_is_swapped_in_within_an_epoch_never_has_the_plain_name():
    optimizer, held_out = sgd(model := network()), loader(8, seed=1)
    average = [weight.detach().clone() for weight in model.parameters()]

    def swap():
        for index, weight in enumerate(model.parameters()):
            weight.data, average[index] = average[index], weight.data

    def train():
        for step, batch in enumerate(loader(1200), 1):
            epoch(model, optimizer, [batch])
            if step % 70 == 0:
                swap(), evaluate(model, held_out), swap(), evaluate(model, held_out)

    assert names_of(train) == ["validation_model2", "validation"] * 2


def test_the_best_weights_that_are_loaded_for_a_test_are_the_models():
    best = copy.deepcopy((model := network()).state_dict())

    def train():
        fit(model, epochs=1)
        model.load_state_dict(best)
        evaluate(model, loader(8, seed=1))

    assert names_of(train) == ["validation"]


def test_a_second_stage_from_the_best_weights_is_the_same_model():
    best, held_out = copy.deepcopy((model := network()).state_dict()), loader(8, seed=1)

    def train():
        for _ in range(2):
            fit(model, epochs=1)
            evaluate(model, held_out)
            model.load_state_dict(best)

    assert names_of(train) == ["validation"] * 2


def test_the_weights_that_a_schedule_free_optimizer_evaluates_are_the_models():
    optimizer = sgd(model := network())

    def train():
        epoch(model, optimizer, loader(16))
        for weight in model.parameters():
            weight.data *= 2
        optimizer.param_groups[0]["train_mode"] = False
        evaluate(model, loader(8, seed=1))
        for weight in model.parameters():
            weight.data /= 2

    assert names_of(train) == ["validation"]


def test_a_model_is_known_by_weights_whose_own_module_is_never_called():
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(6, 6).requires_grad_(False)
            self.heads = nn.ParameterList([torch.randn(6, 3)])

        def forward(self, x):
            return self.body(x) @ self.heads[0]

    model = Probe()
    assert names_of(lambda: (fit(model), evaluate(model, loader(8, seed=1)))) == ["validation"]


def test_one_ranks_part_of_a_split_has_another_name():
    model, held_out = network(), dataset(16, seed=1)
    shard = DataLoader(held_out, 8, sampler=DistributedSampler(held_out, 2, 0))
    assert names_of(lambda: (fit(model), evaluate(model, shard))) == ["validation_shard"]


def test_models_of_one_shape_keep_their_names_with_fresh_optimizers():
    models, held_out = (network(), network()), loader(8, seed=1)

    def train():
        for model in models * 2:
            fit(model, epochs=1)
            evaluate(model, held_out)
        evaluate(lambda x: models[0](x) + models[1](x), held_out)

    assert names_of(train) == ["validation", "validation_model2"] * 2 + ["validation_model3"]


def test_each_fold_has_a_name_of_its_own_from_before_its_training():
    def fold(data, start):
        model, held_out = network(), range(start, start + 8)
        evaluate(model, DataLoader(Subset(data, held_out), 8))
        epoch(model, sgd(model), DataLoader(Subset(data, [*{*range(24)} - {*held_out}]), 8))
        evaluate(model, DataLoader(Subset(data, held_out), 8))

    data = dataset(24)
    names = names_of(lambda: [fold(data, start) for start in (0, 8, 16)])
    assert names == [name for name in ("validation", "validation2", "validation3") for _ in "ab"]


def test_a_fresh_copy_or_a_new_head_takes_the_last_ones_place():
    body, held_out = network(outputs=6), loader(8, seed=1)

    def probe():
        head = nn.Linear(6, 3)
        epoch(lambda x: head(body(x).detach()), sgd(head), loader(16))
        evaluate(nn.Sequential(body, head), held_out)

    def train():
        optimizer = sgd(body)
        for _ in range(3):
            epoch(body, optimizer, loader(16))
            probe()
            evaluate(copy.deepcopy(body), held_out)
            epoch(body, optimizer, loader(16))
            gc.collect()

    assert names_of(train) == ["validation", "validation_model2"] * 3


@pytest.mark.parametrize("copies", [False, True])
def test_later_rounds_of_a_cycle_are_of_the_same_split(copies):
    optimizer, right = sgd(model := network()), []

    def train():
        training, held_out = itertools.cycle(loader(16)), itertools.cycle(loader(20, seed=1))
        for _ in range(5):
            epoch(model, optimizer, [next(training)])
            batches = itertools.islice(held_out, 2)
            taken = []
            evaluate(
                model, (taken.append(b) or (b[0], b[1] + 0 if copies else b[1]) for b in batches)
            )
            x, y = map(torch.cat, zip(*taken, strict=True))
            right.append(-model(x).log_softmax(1)[range(len(y)), y].mean().item())

    assert [values["validation_loss"] for _, values in observed(train)[1].results] == approx(right)


class Halves(Noisy):
    def __init__(self, split):
        self.x, self.y, self.split = X, Y, split

    def __len__(self):
        return 32

    def __getitem__(self, index):
        index += {"test": 64, "held out": 32}.get(self.split, 0)
        return self.x[index] + (self.split == "augmented") * torch.randn(6), self.y[index]


@pytest.mark.parametrize("is_one_object", [False, True])
def test_splits_of_equal_length_that_a_flag_chooses(is_one_object):
    model, shared = network(), Halves("")

    def batches(split):
        shared.split = split
        return DataLoader(shared if is_one_object else Halves(split), 8, shuffle=True)

    def train():
        optimizer = sgd(model)
        for _ in range(2):
            epoch(model, optimizer, batches("augmented"))
            for split in ("plain", "held out", "test"):
                evaluate(model, batches(split))

    assert names_of(train) == ["evaluation", "validation", "validation2"] * 2


def test_an_evaluation_needs_neither_a_loader_nor_no_grad_in_eval_mode():
    optimizer = sgd(model := network(nn.Dropout()))

    def train():
        losses = []
        for _ in range(3):
            update(optimizer, F.cross_entropy(model.train()(X)[:40], Y[:40]))
            losses.append(F.cross_entropy(model.eval()(X)[40:], Y[40:]).item())
        return losses

    _, notes, losses = observed(train)
    found = [(step, values["evaluation_loss"]) for step, values in notes.results]
    assert found == [(step, approx(loss)) for step, loss in enumerate(losses, 1)]


@pytest.mark.parametrize("splits", [1, 2])
def test_batches_by_hand_are_averaged_unless_the_loop_goes_over_splits_too(splits):
    optimizer = sgd(model := network())

    def train():
        for _ in range(2):
            epoch(model, optimizer, [(X, Y)] * 30)
            if splits == 1:
                evaluate(model, zip(X.split(28), Y.split(28), strict=True))
            for x, y in zip(X.chunk(2), Y.chunk(2), strict=True) if splits == 2 else ():
                evaluate(model, zip(x.split(8), y.split(8), strict=True))

    results = observed(train)[1].results
    assert [list(values) for _, values in results] == [
        ["evaluation_loss", "evaluation_accuracy"]
    ] * (4 - 2 * splits)
    if splits == 1:
        assert results[1][1]["evaluation_loss"] == approx(evaluate(model, [(X, Y)])[0])


def test_a_loss_of_a_whole_passs_joined_outputs_is_that_passs():
    model = network()

    def train():
        fit(model, epochs=1)
        with torch.no_grad():
            scores = torch.cat([model(x) for x, _ in loader(20, seed=1)])
            return F.cross_entropy(scores, dataset(20, seed=1).tensors[1]).item()

    obs, _, loss = observed(train)
    assert obs.value()["validation_loss"] == approx(loss)


@pytest.mark.parametrize("with_loader", [True, False])
def test_a_loss_under_no_grad_at_every_step_does_not_wait_for_the_device(with_loader):
    optimizer = sgd(model := network())

    def train():
        before = Remote.reads
        for x, y in loader(72) if with_loader else [dataset(8).tensors] * 9:
            x, y = x.as_subclass(Remote), y.as_subclass(Remote)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            with torch.no_grad():
                F.cross_entropy(model(x), y)
        return Remote.reads - before

    assert observed(train, oo.Loss())[2] == 0


def test_an_accuracy_of_fakes_alone_is_not_the_runs():
    generator, critic = network(outputs=6), network()
    for_generator, for_critic = sgd(generator), sgd(critic)

    def train():
        for x, y in loader(32):
            fake = generator(torch.randn_like(x))
            update(for_generator, F.cross_entropy(critic(fake), y))
            update(for_critic, sum(F.cross_entropy(critic(each), y) for each in (x, fake.detach())))

    assert "accuracy" not in observed(train, oo.Accuracy())[0].value()


MASK = torch.rand(96, generator=torch.Generator().manual_seed(0)) < torch.linspace(0.2, 1, 96)
MASKED = {
    "multiplied": lambda each, kept: (each * kept).sum() / kept.sum(),
    "chosen": lambda each, kept: each.where(kept, 0).sum() / kept.sum(),
    "picked": lambda each, kept: each[kept].mean(),
    "filled": lambda each, kept: each.masked_fill(~kept, 0).sum() / kept.sum(),
}


@pytest.mark.parametrize("way", MASKED)
@pytest.mark.parametrize("parts", [1, 3])
def test_a_masked_loss_is_the_mean_over_all_that_it_kept(way, parts):
    optimizer = sgd(model := network(), 0.0)

    def train():
        for index, (x, y, kept) in enumerate(DataLoader(TensorDataset(X, Y, MASK), 16), 1):
            (MASKED[way](F.cross_entropy(model(x), y, reduction="none"), kept) / parts).backward()
            if index % parts == 0:
                optimizer.step()
                optimizer.zero_grad()

    (right,) = evaluate(model, [(X[MASK], Y[MASK])])
    assert observed(train, oo.Loss())[0].value()["loss"] == approx(right)


@pytest.mark.parametrize("on_device", [False, True])
def test_sums_that_are_divided_by_the_updates_count_are_its_loss(on_device):
    optimizer = sgd(model := network(), 0.0)
    x, y = (each.as_subclass(Remote) if on_device else each for each in (X, Y.where(MASK, -100)))

    def train():
        for inputs, labels in zip(x.split(32), y.split(32), strict=True):
            summed = F.cross_entropy(model(inputs), labels, reduction="sum")
            (summed / (y != -100).sum()).backward()
        optimizer.step()

    (right,) = evaluate(model, [(X[MASK], Y[MASK])])
    assert observed(train, oo.Loss())[0].value()["loss"] == approx(right)


def test_a_summed_training_loss_does_not_depend_on_the_batches_sizes():
    model, summed = network(outputs=6), nn.MSELoss(reduction="sum")
    batches = DataLoader(TensorDataset(X, X), 40)
    obs, _, _ = observed(lambda: epoch(model, sgd(model, 0.0), batches, summed), oo.Loss())
    assert obs.value()["loss"] == approx(F.mse_loss(model(X), X).item())


def test_a_divided_loss_beside_an_undivided_penalty_is_not_called_the_loss():
    optimizer = sgd(model := network())

    def train():
        for index, (x, y) in enumerate(loader(48), 1):
            (F.cross_entropy(model(x), y) / 4 + model[0].weight.norm()).backward()
            if index in (4, 6):
                optimizer.step()

    _, notes, _ = observed(train)
    assert (notes.of("loss"), len(notes.of("backward_loss"))) == ([], 2)


@pytest.mark.parametrize(("metric", "kept"), [(oo.Accuracy, 0), (lambda: oo.Accuracy(top_k=2), 3)])
def test_large_scores_are_kept_for_an_update_only_if_a_metric_needs_them(metric, kept):
    optimizer, storages = sgd(model := network(outputs=1000)), []
    obs = oo.ObserverList(metric())
    with oo.observe(obs):
        for x, y in loader(24):
            storages.append(weakref.ref((scores := model(x)).untyped_storage()))
            F.cross_entropy(scores, y).backward()
        del scores
        gc.collect()
        assert sum(storage() is not None for storage in storages) == kept
        optimizer.step()


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_loader_gives_epochs():
    _, notes, _ = observed(
        lambda: fit(network(), epochs=2, batches=StatefulDataLoader(dataset(20), 8))
    )
    assert notes.epochs == [3, 6]


def test_the_time_between_epochs_and_of_evaluations_is_no_steps(timer):
    optimizer = sgd(model := network())

    def taking(seconds):
        return lambda x: (timer.advance(seconds), model(x))[1]

    with oo.observe(obs := oo.ObserverList(oo.Speed(window="global"), timer=timer)):
        for _ in range(3):
            timer.advance(50)
            epoch(taking(1), optimizer, loader(32))
            timer.advance(20)
            evaluate(taking(3), loader(16, seed=1))
    assert obs.value()["step_time"] == approx(1)
    phases = {"forward": 12, "evaluation": 18, "other": 210, "data": 0, "backward": 0}
    assert obs.run.annotations["time"] == approx(phases | {"optimizer": 0})


def evaluate_on_a_rank(rank, cases):
    torch.manual_seed(0)
    model, found = network(), []
    for size, batch_size, shuffle in cases:
        held_out = dataset(size, seed=1)
        with oo.observe(obs := oo.ObserverList(distributed=True)):
            fit(model, epochs=1, batches=loader(8))
            sampler = DistributedSampler(held_out, shuffle=shuffle)
            evaluate(model, DataLoader(held_out, batch_size, sampler=sampler))
        x, y = held_out.tensors
        right = [*evaluate(model, [(x, y)]), (model(x).argmax(1) == y).float().mean().item()]
        found.append((list(obs.value().values()), right))
    return found


def test_samples_that_pad_the_ranks_shares_count_once():
    cases = [(7, 2, False), (7, 1, True), (4, 8, True), (9, 2, False)]
    for found, right in on_ranks(3, evaluate_on_a_rank, cases)[0]:
        assert found == approx(right, rel=1e-5)


PADDED = torch.randint(3, (96, 5), generator=torch.Generator().manual_seed(0))
PADDED[:, 2:][~MASK] = -100


def by_position(scores):
    return scores[:, :, None] * torch.arange(5)


@pytest.mark.parametrize(
    ("loss_fn", "targets", "is_named"),
    [
        (lambda s, y: F.mse_loss(s, y, reduction="none").sum(1).mean(), X[:, :3], False),
        (lambda s, y: F.mse_loss(s, y, reduction="sum") / (2 * len(y)), X[:, :3], False),
        (lambda s, y: F.mse_loss(s, y, reduction="sum") / len(y), X[:, :3], True),
        (lambda s, y: F.cross_entropy(by_position(s), y, reduction="sum") / len(y), PADDED, True),
        (lambda s, y: F.cross_entropy(by_position(s), y, reduction="none").mean(), PADDED, True),
        (lambda s, y: F.cross_entropy(by_position(s), y).mean(), PADDED, True),
    ],
)
def test_a_loss_that_is_reduced_by_hand_keeps_its_scale(loss_fn, targets, is_named):
    model, data = network(), TensorDataset(X, targets)

    def train():
        epoch(model, sgd(model, 0.0), DataLoader(Subset(data, range(50)), 16), loss_fn)
        with torch.no_grad():
            for x, y in DataLoader(Subset(data, range(50, 96)), 16):
                loss_fn(model(x), y)

    values = observed(train, oo.Loss())[0].value()
    right = [loss_fn(model(X[part]), targets[part]).item() for part in (slice(50), slice(50, 96))]
    assert values["loss"] == approx(right[0], rel=1e-5)
    assert values.get("validation_loss") == (approx(right[1], rel=1e-5) if is_named else None)


def test_batches_whose_losses_are_added_up_all_count():
    optimizer = sgd(model := network())

    def train():
        losses = []
        for x, y in loader(96):
            losses.append(F.cross_entropy(model(x), y))
            if len(losses) == 4:
                update(optimizer, sum(losses))
                losses = []

    assert observed(train)[1].of("batch_size") == [32] * 3


def test_a_model_that_is_initialized_anew_for_each_fold_has_not_seen_the_last_ones_data():
    model, data = network(), dataset(32)

    def train():
        for training, held_out in ((range(16), range(16, 32)), (range(16, 32), range(16))):
            for layer in (model[0], model[2]):
                layer.reset_parameters()
            epoch(model, sgd(model), DataLoader(Subset(data, training), 8))
            evaluate(model, DataLoader(Subset(data, held_out), 8))

    assert [next(iter(values)) for _, values in observed(train)[1].results] == [
        "validation_loss",
        "validation2_loss",
    ]


def test_training_that_goes_on_in_eval_mode_over_new_data_loses_no_update():
    optimizer = sgd(model := network())

    def train():
        first = epoch(model, optimizer, loader(16))
        return first + epoch(model.eval(), optimizer, loader(16, seed=1))

    _, notes, losses = observed(train)
    assert (notes.of("loss"), notes.results) == (losses, [])


def test_a_second_cross_entropy_that_only_a_close_look_sees_leaves_no_accuracy_in_between():
    def loss_fn(scores, y):
        return F.cross_entropy(scores, y) + F.cross_entropy(-scores, y).square()

    obs = observed(lambda: fit(network(), epochs=5, loss_fn=loss_fn), oo.Accuracy())[0]
    assert "accuracy" not in obs.value()


def test_an_evaluation_that_masks_its_own_padding_is_not_averaged_over_it():
    model, data = network(), TensorDataset(X, PADDED.clamp(min=0))

    def train():
        padded = nn.CrossEntropyLoss(ignore_index=0)
        epoch(
            lambda x: by_position(model(x)),
            sgd(model),
            DataLoader(Subset(data, range(48)), 16),
            padded,
        )
        with torch.no_grad():
            for x, y in DataLoader(Subset(data, range(48, 96)), 16):
                F.cross_entropy(by_position(model(x)), y, reduction="none")[y != 0].mean()

    assert observed(train)[1].results == []


def test_splits_by_samplers_of_ones_own_do_not_share_a_name():
    class Chunk(torch.utils.data.Sampler):
        def __init__(self, start):
            self.start = start

        def __iter__(self):
            return iter(range(self.start, self.start + 32))

    model, data = network(), dataset(96)
    training, *held_out = (DataLoader(data, 8, sampler=Chunk(start)) for start in (0, 32, 64))

    def train():
        optimizer = sgd(model)
        for batches in (*held_out, *held_out):
            epoch(model, optimizer, training)
            evaluate(model, batches)

    names = [next(iter(values)) for _, values in observed(train)[1].results]
    assert names == ["evaluation_loss", "evaluation2_loss"] * 2


def test_samples_are_counted_where_the_loop_evaluates_before_it_trains_on_a_batch_or_skips_one():
    optimizer = sgd(model := network())

    def train():
        for _ in range(2):
            for index, (x, y) in enumerate(loader(44)):
                if index % 3 == 0:
                    evaluate(model, loader(16, seed=1))
                loss = F.cross_entropy(model(x), y)
                if index != 2:
                    update(optimizer, loss)

    assert observed(train)[1].of("batch_size") == [8, 8, 8, 8, 4] * 2


@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize("is_convolutional", [False, True])
def test_rows_that_were_trained_on_with_no_loader_are_not_held_out(size, is_convolutional):
    first = nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 1, 1), nn.Flatten()
    model = nn.Sequential(*first * is_convolutional, network())

    def train():
        epoch(model, sgd(model), [(X[i], Y[i]) for i in torch.randperm(64).split(size)])
        evaluate(model, DataLoader(TensorDataset(X[:64], Y[:64]), 8))
        evaluate(model, DataLoader(TensorDataset(X[64:], Y[64:]), 8))

    assert names_of(train) == ["evaluation", "validation"]


def test_an_evaluation_by_a_focal_loss_gives_its_accuracy():
    def focal(scores, y):
        each = F.cross_entropy(scores, y, reduction="none")
        return ((1 - (-each).exp()) ** 2 * each).mean()

    def train():
        epoch(model, sgd(model), loader(seed=1), focal)
        with torch.no_grad():
            return [focal(model(x), y) for x, y in DataLoader(WHOLE, 20)]

    model = network()
    ((_, values),) = observed(train)[1].results
    assert values == {
        "validation_cross_entropy": approx(F.cross_entropy(model(X), Y).item()),
        "validation_accuracy": approx((model(X).argmax(1) == Y).double().mean().item()),
    }


def test_a_sparse_input_with_no_loader_is_trained_on():
    weight = nn.Parameter(torch.zeros(6, 3))
    optimizer, obs = torch.optim.SGD([weight], 0.1), oo.ObserverList(oo.Loss())
    with oo.observe(obs):
        loss = update(optimizer, F.cross_entropy(torch.mm(X.to_sparse(), weight), Y))
    assert obs.value()["loss"] == approx(loss)
