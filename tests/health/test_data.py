"""Mistakes with data and its splits, and their sound look-alikes."""

import random
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
    random_split,
)

from tests.health.cases import (
    WIDTH,
    Cases,
    accuracy,
    adam,
    batched,
    blobs,
    drawn,
    mlp,
    module,
    train,
)
from tests.runner.loops import evaluate, sgd, update

cases = Cases()
(X, Y), HELD_OUT = blobs(240), blobs(64, 1)


def fit(batches, look, model=None, epochs=3):
    optimizer = sgd(model := model or mlp(), 0.1)
    for _ in range(epochs):
        look(train(model.train(), batches() if callable(batches) else batches, optimizer).eval())


@cases.twins("data-leak", "of the 60 rows")
def held_out_rows_trained_on_with_no_loader(bug):
    end = 240 if bug else 180
    fit(lambda: drawn(X[:end], Y[:end], 15), lambda model: accuracy(model, [(X[180:], Y[180:])]))


@cases.twins("data-leak", "% or more of the 70")
def split_twice(bug):
    data = TensorDataset(X, Y)
    (training, held_out), (_, other) = (random_split(data, [170, 70]) for _ in range(2))
    held_out = DataLoader(other if bug else held_out, 32)
    fit(DataLoader(training, 16, shuffle=True), lambda model: evaluate(model, held_out), epochs=1)


@cases.twins("data-leak")
def split_anew_for_each_epoch(bug):
    data, optimizer = TensorDataset(X, Y), sgd(model := mlp())
    for _ in range(3):
        generator = None if bug else torch.Generator().manual_seed(0)
        training, held_out = random_split(data, [180, 60], generator)
        accuracy(train(model, DataLoader(training, 16, True), optimizer), DataLoader(held_out, 32))


@cases.twins("data-leak")
def copied_before_the_split(bug):
    rows = torch.arange(240).repeat(2)[torch.randperm(480)] if bug else torch.randperm(240)
    held_out, training = rows[:80], rows[80:].repeat(1 if bug else 2)
    held_out = batched(X[held_out], Y[held_out], shuffle=False)
    fit(batched(X[training], Y[training]), lambda model: accuracy(model, held_out), epochs=2)


@cases.twins("data-leak")
def one_model_for_all_folds_with_no_loader(bug):
    model = mlp()
    for fold in range(3):
        is_held_out = torch.arange(240) % 3 == fold
        for layer in () if bug else model[::2]:
            layer.weight.data.normal_(0, 0.2)
        train(model, drawn(X[~is_held_out], Y[~is_held_out], 30))
        evaluate(model, [(X[is_held_out], Y[is_held_out])])


@cases.sound
def the_training_set_or_a_part_of_it_is_scored_too():
    part, held_out = batched(X[:64], Y[:64]), batched(*HELD_OUT)
    fit(batched(X, Y), lambda model: [evaluate(model, each) for each in (part, held_out)], epochs=2)
    fit(batched(X, Y), lambda model: accuracy(model, [(X, Y)]), epochs=2)
    fit(lambda: drawn(X, Y, 20), lambda model: evaluate(model, list(drawn(X, Y, 1))), epochs=2)
    fit(
        lambda: drawn(X, Y, 20),
        lambda model: evaluate(model, zip(X.split(40), Y.split(40), strict=True)),
    )


@cases.sound
def the_only_score_is_on_the_first_rows_of_the_training_set():
    data = TensorDataset(X, Y)
    part = random_split(data, [200, 40])[0]
    for training, first in [
        (data, DataLoader(Subset(data, range(60)), 30)),
        (part, DataLoader(Subset(part, range(60)), 30)),
        (data, batched(X[:60], Y[:60])),
    ]:
        fit(DataLoader(training, 16, True), lambda model, first=first: evaluate(model, first))
    fit(lambda: drawn(X, Y, 15), lambda model: evaluate(model, [(X[:60], Y[:60])]))


@cases.twins("data-leak")
def the_only_score_is_on_rows_that_are_drawn_from_the_training_set(bug):
    once = list(drawn(X, Y, 1, 60))
    fit(batched(X, Y), lambda model: evaluate(model, once if bug else drawn(X, Y, 1, 60)))


@cases.twins("sorted-labels")
def a_sorted_dataset_that_is_built_for_each_epoch(bug):
    order = Y.argsort() if bug else torch.arange(240)
    fit(lambda: batched(X[order], Y[order], shuffle=False), id, epochs=2)


@cases.twins("not-learning")
def one_hot_labels_of_other_rows(bug):
    rows = F.one_hot(Y).float()
    train(mlp(), ((x, y[torch.randperm(16)] if bug else y) for x, y in drawn(X, rows, 160)))


@cases.twins("repeated-samples", "as each other")
def a_generator_in_the_collate_function(bug):
    def noisy(options, samples):
        x, y = default_collate(samples)
        return x + 0.1 * torch.randn(x.shape, **options), y

    collate = partial(noisy, {"generator": torch.Generator() if bug else None})
    train(mlp(), batched(X[:64], Y[:64], num_workers=2, collate_fn=collate))


@cases.sound
def inputs_of_which_there_are_few():
    x = F.pad(torch.randint(2, (400, 7)).float(), (0, WIDTH - 7))
    y = (x[:, 0] + 2 * x[:, 1]).long()
    fit(
        batched(x[:350], y[:350]),
        lambda model: evaluate(model, batched(x[350:], y[350:])),
        epochs=2,
    )


class Transformed(Dataset):
    def __init__(self, x, y, transform):
        self.x, self.y, self.transform = x, y, transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.transform(self.x[index]), self.y[index]


def flipped(x):
    return x.flip(-1) if random.random() < 0.5 else x


def noisy(x):
    return x + 0.3 * torch.randn_like(x)


@cases.twins("random-evaluation", "random_split")
def a_transform_that_the_parts_share(bug):
    random.seed(0)
    parts = random_split(Transformed(X, Y, flipped if bug else torch.clone), [180, 60])
    training, held_out = (DataLoader(part, 16, shuffle=True) for part in parts)
    fit(training, lambda model: accuracy(model, held_out), epochs=2)


@cases.twins("random-evaluation")
def augmented_in_the_loop(bug):
    held_out = batched(*HELD_OUT, shuffle=False)
    fit(batched(X, Y), lambda model: evaluate(lambda x: model(noisy(x) if bug else x), held_out))


@cases.twins("random-evaluation")
def augmented_with_no_loader_and_no_loss(bug):
    x, y = HELD_OUT
    fit(lambda: drawn(X, Y, 8), lambda model: accuracy(model, [(noisy(x) if bug else x, y)]))


@cases.sound
def held_out_inputs_that_differ_on_purpose():
    augmented = DataLoader(Transformed(*HELD_OUT, noisy), 32)
    fit(batched(X, Y), lambda model: [evaluate(model, augmented) for _ in range(3)], epochs=2)
    fit(lambda: drawn(X, Y, 6), lambda model: evaluate(model, drawn(*HELD_OUT, 1, 32)))
    training = DataLoader(Transformed(X, Y, noisy), 48, shuffle=True)
    fit(training, lambda model: evaluate(model, training))
    optimizer = sgd(model := mlp(outputs=WIDTH))
    for _ in range(3):
        train(model, ((noisy(x), x) for x, _ in batched(X, Y, size=48)), optimizer, F.mse_loss)
        with torch.no_grad():
            [F.mse_loss(model(noisy(x)), x) for x, _ in batched(*HELD_OUT, shuffle=False)]


@cases.sound
def pixels_denoised_by_a_cross_entropy():
    def loss_of(x):
        return F.binary_cross_entropy_with_logits(model(noisy(x)), (x > 0).float())

    optimizer = sgd(model := mlp(outputs=WIDTH))
    for _ in range(4):
        for x, _ in batched(X, Y, size=48):
            update(optimizer, loss_of(x))
        with torch.no_grad():
            [loss_of(x) for x, _ in batched(*HELD_OUT, shuffle=False)]


@cases.twins("input-scale", "no layer normalizes")
def raw_features_with_no_loader(bug):
    model = mlp() if bug else module(lambda self, x: self.net(x / 100), net=mlp())
    train(model, drawn(100 * X, Y, 12), adam(model, 0.001))


@cases.twins("input-scale")
def divided_twice(bug):
    train(mlp() if bug else mlp(nn.BatchNorm1d(12)), batched(X / 1000, Y))


@cases.twins("input-scale", "held-out inputs")
def held_out_inputs_not_standardized(bug):
    x, y = HELD_OUT
    held_out = batched(0.25 * x + 0.5 if bug else x, y)
    fit(batched(X, Y), lambda model: accuracy(model, held_out), epochs=1)


@cases.twins("input-scale", "held-out inputs")
def raw_pixels_held_out_with_no_loader(bug):
    x, y = HELD_OUT
    shifted = [(255 * x, y)] if bug else [(255 * x, y), (x, y)]
    fit(lambda: drawn(X, Y, 12), lambda model: evaluate(model, shifted), epochs=1)


ORDER = Y.argsort(stable=True)


@cases.twins("sorted-labels", "4 classes")
def sorted_rows_sliced_by_hand(bug):
    optimizer = sgd(model := mlp())
    for _ in range(2):
        rows = ORDER if bug else torch.randperm(240)
        train(model, zip(X[rows].split(16), Y[rows].split(16), strict=True), optimizer)


@cases.twins("sorted-labels", "shuffle=True")
def positives_and_then_negatives(bug):
    data = batched(X[ORDER], (Y[ORDER, None] < 2).float(), size=2, shuffle=not bug)
    optimizer = sgd(model := mlp(outputs=1))
    for _ in range(2):
        train(model, data, optimizer, F.binary_cross_entropy_with_logits)


@cases.sound
def labels_in_runs_that_are_no_mistake():
    train(mlp(), ((x[y.argsort()], y.sort()[0]) for x, y in drawn(X, Y, 8, 48)))
    rows = torch.cat([ORDER.view(12, 20)[i] for i in (0, 5, 11, 1, 7, 4, 10, 2, 8)])
    fit(batched(X[rows], Y[rows], shuffle=False), id, epochs=2)


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.is_split, self.shuffler = is_split, np.random.default_rng(0)

    def __iter__(self):
        rows = self.shuffler.permutation(96)[get_worker_info().id :: 2]
        return ((X[row], Y[row]) for row in (rows if self.is_split else torch.randperm(96)))


@cases.twins("repeated-samples", "same samples")
def each_worker_shuffles_all_the_data(bug):
    fit(DataLoader(Stream(not bug), 16, num_workers=2), id, epochs=2)


@cases.twins("repeated-samples", "in each epoch")
def workers_seeded_by_their_number(bug):
    data = Transformed(X[:96], Y[:96], lambda x: x + np.float32(np.random.normal(0, 0.1)))
    data.unused = np.random.default_rng(0)
    loader = DataLoader(
        data, 16, True, num_workers=2, worker_init_fn=np.random.seed if bug else None
    )
    fit(loader, id, epochs=2)


@cases.twins("not-learning", "blind guess")
def yes_or_no_labels_that_belong_to_other_rows(bug):
    y = (Y[:, None] == 0).float()
    batches = ((x, y[torch.randperm(16)] if bug else y) for x, y in drawn(X, y, 120))
    train(mlp(outputs=1), batches, loss_fn=F.binary_cross_entropy_with_logits)


@cases.twins("not-learning")
def a_rate_that_is_far_too_low(bug):
    optimizer, data = sgd(model := mlp(), 1e-6 if bug else 0.02), batched(X, Y, size=8)
    for _ in range(4):
        train(model, data, optimizer)


@cases.twins("not-learning")
def labels_shuffled_once_and_learned_by_heart(bug):
    x, y = blobs(640)
    data, optimizer = (
        batched(x, y[torch.randperm(640)] if bug else y, size=32),
        adam(model := mlp(), 0.003),
    )
    for _ in range(10):
        evaluate(train(model, data, optimizer), [HELD_OUT])


@cases.sound
def a_weighted_loss_of_rare_labels():
    optimizer, y = sgd(model := mlp(outputs=2), 0.003), ((Y == 0) & (X[:, 0] > 1.2)).long()
    for x, labels in drawn(X, y, 120, 64):
        update(optimizer, F.cross_entropy(model(x), labels, torch.tensor([1.0, 10.0])))


@cases.twins("data-leak")
def a_full_batch_that_reaches_into_the_held_out_rows(bug):
    end = 220 if bug else 180
    fit([(X[:end], Y[:end])] * 3, lambda model: accuracy(model, [(X[180:], Y[180:])]))


@cases.twins("data-leak")
def every_row_copied_thrice_before_the_split(bug):
    rows = torch.randperm(240) % 80
    held_out = batched(*((X[rows[180:]], Y[rows[180:]]) if bug else HELD_OUT), shuffle=False)
    fit(batched(X[rows[:180]], Y[rows[:180]]), lambda model: accuracy(model, held_out))


def weak_signal(strength, threshold=0.0, size=2400):
    x = torch.randn(size, 2)
    return x, (strength * x[:, 0] + torch.randn(size) > threshold).long()


@cases.twins("not-learning")
def a_hard_task_with_a_slight_lead_on_held_out_rows(bug):
    (x, y), held_out = weak_signal(0.0 if bug else 0.17), weak_signal(0.17, size=3000)
    optimizer = sgd(model := nn.Linear(2, 2), 0.2)
    for _ in range(4):
        train(model, drawn(x, y, 28, 128), optimizer)
        with torch.no_grad():
            F.cross_entropy(model(held_out[0]), held_out[1])


@cases.sound
def a_hard_task_with_a_slight_lead_in_the_first_epoch():
    fit(batched(*weak_signal(0.2, size=5200), size=200), id, nn.Linear(2, 2), epochs=4)


@cases.sound
def rare_positives_that_are_hard_to_tell():
    train(nn.Linear(2, 2), drawn(*weak_signal(0.1, 1.5), 120, 64))


@cases.sound
def the_only_score_is_on_every_nth_row_or_on_a_part_of_the_training_split():
    data = TensorDataset(X, Y)
    training, _ = random_split(data, [200, 40])
    fit(batched(X, Y), lambda model: evaluate(model, batched(X[::4], Y[::4])), epochs=2)
    for whole, part in ((data, range(0, 240, 4)), (training, range(70, 130))):
        scored = DataLoader(Subset(whole, part), 32)
        fit(
            DataLoader(whole, 16, True),
            lambda model, scored=scored: evaluate(model, scored),
            epochs=2,
        )


@cases.twins("data-leak")
def a_sampler_that_has_all_indices(bug):
    data, order = TensorDataset(X, Y), torch.randperm(240).tolist()
    training, held_out = Subset(data, order[0 if bug else 60 :]), Subset(data, order[:60])
    fit(DataLoader(training, 16, True), lambda model: evaluate(model, DataLoader(held_out, 32)))


@cases.twins("random-evaluation")
def augmented_batches_with_no_loader(bug):
    def look(model):
        x, y = HELD_OUT
        accuracy(model, list(zip((noisy(x) if bug else x).split(16), y.split(16), strict=True)))

    fit(lambda: drawn(X, Y, 6), look)


@cases.sound
def noise_at_test_time_or_only_in_the_training_set():
    x, y = HELD_OUT
    fit(lambda: drawn(X, Y, 6), lambda model: accuracy(model, [(noisy(x), y), (noisy(x), y)]))
    fit(lambda: drawn(X, Y, 6), lambda model: accuracy(model, [(noisy(X[:64]), Y[:64]), (x, y)]))


@cases.twins("sorted-labels")
def one_sample_at_a_time(bug):
    order = Y[:80].argsort() if bug else torch.arange(80)
    train(mlp(), [*zip(X[order], Y[order], strict=True)] * 2)


@cases.twins("not-learning")
def a_loss_that_is_averaged_by_hand(bug):
    def loss_fn(scores, y):
        return F.cross_entropy(scores, y.roll(1) if bug else y, reduction="none").mean()

    train(mlp(), drawn(X, Y, 110), loss_fn=loss_fn)


@cases.sound
def a_slow_start():
    train(model := mlp(), drawn(X, Y, 340), sgd(model, 0.001))


@cases.twins("not-learning")
def a_short_run_that_learns_only_after_the_first_close_look(bug):
    optimizer = sgd(model := mlp(), 1e-6)
    train(model, drawn(X, Y, 70), optimizer)
    optimizer.param_groups[0]["lr"] = 1e-6 if bug else 0.1
    train(model, drawn(X, Y, 70), optimizer)


@cases.twins("not-learning")
def a_loss_that_is_still_on_its_way_down_to_a_blind_guess(bug):
    train(model := mlp(outputs=50), drawn(X, Y, 110), sgd(model, 1e-6 if bug else 0.005))


@cases.sound
def a_short_run_that_has_learned_only_how_frequent_each_word_is():
    words = torch.multinomial(1 / torch.arange(1.0, 21) ** 1.5, 4000, replacement=True)
    train(nn.Linear(1, 20), drawn(torch.ones(4000, 1), words, 110, 64))


test_loops = cases.test()
