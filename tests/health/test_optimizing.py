"""Mistakes with gradients, optimizers, schedules and state dicts, and their sound look-alikes."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

from tests.health.cases import (
    WIDTH,
    Cases,
    accuracy,
    adam,
    batched,
    blobs,
    drawn,
    examined,
    mlp,
    module,
    train,
)
from tests.runner.loops import evaluate, sgd, update

cases = Cases()
X, Y = blobs()


@cases.twins("gradients-discarded", "followed 2 backward passes")
def cleared_for_each_chunk_with_no_loader(bug):
    optimizer = sgd(model := mlp())
    for x, y in drawn(X, Y, 6):
        for index, (a, b) in enumerate(zip(x.chunk(2), y.chunk(2), strict=True)):
            if bug or not index:
                model.zero_grad(set_to_none=False)
            F.cross_entropy(model(a), b).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@cases.twins("gradients-discarded")
def cleared_after_each_micro_batch_behind_a_scaler(bug):
    optimizer, scaler = sgd(model := mlp()), torch.amp.GradScaler("cpu")
    for index, (x, y) in enumerate(batched(X, Y, size=8), 1):
        scaler.scale(F.cross_entropy(model(x), y) / 4).backward()
        if index % 4 == 0:
            scaler.step(optimizer)
            scaler.update()
        if bug or index % 4 == 0:
            optimizer.zero_grad()


@cases.sound
def a_first_pass_for_an_attack_or_for_sharpness():
    optimizer = sgd(model := mlp())
    for x, y in drawn(X, Y, 8):
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        update(optimizer, F.cross_entropy(model((x + 0.1 * x.grad.sign()).detach()), y))
    for x, y in batched(X, Y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        shifts = [(each, 0.01 * each.grad) for each in model.parameters()]
        for each, shift in shifts:
            each.data += shift
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for each, shift in shifts:
            each.data -= shift
        optimizer.step()


@cases.sound
def gradients_of_each_sample_collected_by_hand():
    optimizer = sgd(model := mlp())
    for x, y in drawn(X, Y, 6, size=3):
        totals = [0] * 4
        for a, b in zip(x, y, strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(a[None]), b[None]).backward()
            clip_grad_norm_(model.parameters(), 1.0)
            totals = [t + each.grad for t, each in zip(totals, model.parameters(), strict=True)]
        for total, each in zip(totals, model.parameters(), strict=True):
            each.grad.copy_(total / 3)
        optimizer.step()
    for x, y in drawn(X, Y, 40, size=1):  # As for the Fisher information.
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
    train(model, optimizer=optimizer)


@cases.twins("wrong-clipping", "after optimizer.step()")
def clipped_by_value_after_the_step(bug):
    optimizer = sgd(model := mlp())
    for x, y in drawn(X, Y, 8):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        actions = [lambda: clip_grad_value_(model.parameters(), 0.1), optimizer.step]
        for action in actions[::-1] if bug else actions:
            action()
        clip_grad_norm_(model.parameters(), float("inf"))  # It only measures.


@cases.twins("wrong-clipping", "unscale_")
def clipped_before_unscaling(bug):
    optimizer, scaler = sgd(model := mlp()), torch.amp.GradScaler("cpu")
    for x, y in batched(X, Y):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        clip_grad_norm_(model.parameters(), 1.0 if bug else scaler.get_scale())
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()


@cases.twins("wrong-clipping")
def clipped_for_each_micro_batch(bug):
    optimizer = sgd(model := mlp())
    for index, (x, y) in enumerate(batched(X, Y), 1):
        loss = F.cross_entropy(model(x), y)
        bug and clip_grad_norm_(model.parameters(), 1.0)
        loss.backward()
        bug or clip_grad_norm_(model.parameters(), 1.0)
        if index % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


@cases.sound
def two_optimizers_that_each_clip_their_own():
    body, head = mlp(outputs=6), nn.Linear(6, 4)
    optimizers = {body: sgd(body), head: sgd(head)}
    for x, y in batched(X, Y):
        F.cross_entropy(head(body(x)), y).backward()
        for part, optimizer in optimizers.items():
            clip_grad_value_(part.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()


@cases.twins("optimizer-recreated", "a new SGD")
def built_for_each_step(bug):
    model = mlp()
    for x, y in drawn(X, Y, 8):
        update(sgd(model, momentum=0.9 * bug), F.cross_entropy(model(x), y))


@cases.twins("optimizer-recreated")
def built_anew_to_lower_the_rate(bug):
    model, optimizer = mlp(), None
    for number in range(5):
        state, optimizer = optimizer and optimizer.state_dict(), adam(model, 0.01 * 0.9**number)
        if state and not bug:
            optimizer.load_state_dict(state)
        train(model, batched(X[:64], Y[:64]), optimizer)


@cases.sound
def new_optimizers_for_new_starts():
    model = mlp()
    start = copy.deepcopy(model.state_dict())
    for _ in range(6):
        for each, value in zip(model.parameters(), start.values(), strict=True):
            each.data.copy_(value)
        train(model, drawn(X, Y, 3), adam(model))
    for rate in (0.1, 0.03, 0.01, 0.003, 0.001):
        model.load_state_dict(start)
        train(model, batched(X[:48], Y[:48]), adam(model, rate))
    for task in range(5):
        train(model, batched(*blobs(48, task)), adam(model))


def scheduled(make, by_batch, epochs=6):
    scheduler = make(optimizer := sgd(model := mlp(), 0.1))
    for _ in range(epochs):
        for x, y in batched(X, Y):
            update(optimizer, F.cross_entropy(model(x), y))
            by_batch and scheduler.step()
        by_batch or scheduler.step()


def add_schedule(name, make, is_by_batch, **options):
    def twin(bug):
        scheduled(make, is_by_batch != bug, **options)

    twin.__name__ = name
    cases.twins("wrong-schedule")(twin)


add_schedule("exponential", lambda o: lr_scheduler.ExponentialLR(o, 0.7), False)
add_schedule("milestones", lambda o: lr_scheduler.MultiStepLR(o, [2, 4]), False)
add_schedule("cosine_in_epochs", lambda o: lr_scheduler.CosineAnnealingLR(o, 6), False)
add_schedule("cosine_in_steps", lambda o: lr_scheduler.CosineAnnealingLR(o, 60), True)
add_schedule("line_in_steps", lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 - n / 60), True)
add_schedule("warm_up", lambda o: lr_scheduler.LambdaLR(o, lambda n: min(1, (n + 1) / 25)), True)
add_schedule("linear_warm_up", lambda o: lr_scheduler.LinearLR(o, 0.01, total_iters=30), True)
add_schedule("cyclic", lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.1, step_size_up=20), True)


@cases.sound
def schedules_that_only_look_wrong():
    scheduled(lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=5), False, epochs=4)
    scheduled(lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 7), True, epochs=4)
    scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 200), False, epochs=4)
    scheduled(lambda o: lr_scheduler.LinearLR(o, 0.2, total_iters=5), False, epochs=4)
    scheduled(lambda o: lr_scheduler.LinearLR(o, 0.1, total_iters=20), False, epochs=4)


add_schedule("long_cosine", lambda o: lr_scheduler.CosineAnnealingLR(o, 12), False, epochs=12)


def plateau(mode, measure):
    optimizer = sgd(model := mlp(), 0.05)
    scheduler, held_out = lr_scheduler.ReduceLROnPlateau(optimizer, mode), [blobs(100, 1)]
    for _ in range(5):
        train(model, optimizer=optimizer)
        scheduler.step(measure(model, held_out))


@cases.twins("wrong-schedule", 'Set mode="min"')
def plateau_of_a_loss(bug):
    plateau("max" if bug else "min", lambda *args: evaluate(*args)[0])


@cases.twins("wrong-schedule", 'Set mode="max"')
def plateau_of_a_percentage(bug):
    plateau("min" if bug else "max", lambda *args: 100 * accuracy(*args))


@cases.sound
def plateau_of_a_held_out_loss_that_rises():
    plateau("min", lambda model, data: evaluate(model, [(data[0][0], (data[0][1] + 1) % 4)])[0] / 4)


@cases.twins("graph-kept", "last 10 backward passes")
def losses_in_a_list(bug):
    optimizer, losses = sgd(model := mlp()), []
    for x, y in drawn(X, Y, 14):
        loss = (model(x) - F.one_hot(y, 4)).square().mean()
        update(optimizer, loss / 2)
        losses.append(loss if bug else loss.detach())


@cases.twins("graph-kept", "torch.no_grad()")
def evaluated_with_gradients(bug):
    model, total = train(mlp()).eval(), 0
    for x, y in batched(*blobs(80, 1), shuffle=False):
        loss = F.cross_entropy(model(x), y)
        total += loss if bug else loss.item()


@cases.twins("graph-kept", "torch.no_grad()")
def a_history_of_held_out_losses(bug):
    optimizer, history = sgd(model := mlp()), []
    for _ in range(5):
        train(model.train(), drawn(X, Y, 14), optimizer)
        loss = F.cross_entropy(model.eval()(X), Y)
        history.append(loss if bug else loss.item())


@cases.sound
def losses_gathered_for_one_pass_or_left_to_the_collector():
    optimizer = sgd(model := mlp())
    for _ in range(3):
        update(optimizer, sum(F.cross_entropy(model(x), y) for x, y in batched(X, Y)) / 10)
    for x, y in drawn(X, Y, 14):
        cycle = [F.cross_entropy(model(x), y)]
        cycle.append(cycle)
        update(optimizer, cycle[0])


@cases.sound
def a_formula_summed_over_a_whole_loader():
    optimizer = sgd(model := mlp(nn.Dropout()))
    for _ in range(2):
        update(optimizer, sum(model(x).square().mean() for x, _ in batched(X, Y, size=8)) / 20)


def keeps_the_best(take, into=None, last_is_best=False):
    optimizer = sgd(model := mlp())
    for number in range(3):
        train(model, drawn(X, Y, 3), optimizer)
        if number < 2 or last_is_best:
            best = take(model.state_dict())
    (into or model).load_state_dict(best)


@cases.twins("best-weights-not-copied")
def detached_and_not_cloned(bug):
    keeps_the_best(
        lambda state: {k: v.detach().cpu() if bug else v.clone() for k, v in state.items()}
    )


@cases.twins("best-weights-not-copied", "test_optimizing.py, line")
def a_shallow_copy_for_another_model(bug):
    keeps_the_best(copy.copy if bug else copy.deepcopy, mlp())


@cases.twins("best-weights-not-copied")
def the_last_happens_to_be_the_best(bug):
    keeps_the_best(dict if bug else copy.deepcopy, last_is_best=True)


@cases.sound
def a_state_dict_edited_and_a_target_network_renewed():
    optimizer, target = sgd(model := mlp()), mlp()
    for _ in range(3):
        train(model, drawn(X, Y, 3), optimizer)
        target.load_state_dict(state := model.state_dict())
        state["2.bias"] = torch.zeros(4)
        model.load_state_dict(state)


@cases.sound
def weights_pruned_through_a_state_dict():
    optimizer = sgd(model := mlp())
    for _ in range(3):
        state = train(model, drawn(X, Y, 3), optimizer).state_dict()
        state["0.weight"][0] = 0
        model.load_state_dict(state)


def loaded(state, model=None):
    (model := model or mlp()).load_state_dict(state, strict=False)
    train(model, drawn(X, Y, 2))


@cases.twins("weights-not-loaded", "'model'")
def a_whole_checkpoint_for_a_state_dict(bug):
    checkpoint = {"model": mlp().state_dict(), "epoch": 3}
    loaded(checkpoint if bug else checkpoint["model"])


@cases.twins("weights-not-loaded", "filled 2 of the 4")
def a_backbone_that_was_renamed(bug):
    loaded({k.replace("0.", "body." if bug else "0."): v for k, v in mlp().state_dict().items()})


@cases.sound
def an_adapter_a_part_and_a_second_try():
    loaded({"2.bias": torch.zeros(4)})
    loaded(mlp().state_dict() | {"decoder.weight": torch.zeros(99, 99)})
    (model := mlp()).load_state_dict({"module.0.weight": torch.zeros(12, WIDTH)}, strict=False)
    loaded(mlp().state_dict(), model)


@cases.twins("parameter-not-optimized", "nn.Parameter")
def a_tensor_that_is_no_parameter(bug):
    shift = torch.zeros(4, requires_grad=True)
    shift = shift if bug else nn.Parameter(shift)
    train(module(lambda self, x: self.net(x) + self.shift, net=mlp(), shift=shift), drawn(X, Y, 40))


@cases.twins("parameter-not-optimized", "runs a new Linear")
def a_layer_assigned_in_each_forward_pass(bug):
    def forward(self, x):
        self.out = nn.Linear(6, 4) if bug else self.out
        return self.out(self.net(x))

    train(module(forward, net=mlp(outputs=6), out=None if bug else nn.Linear(6, 4)))


@cases.sound
def fixed_inputs_with_gradients_and_a_loaded_backbone():
    optimizer, points = sgd(model := mlp()), X[:20].clone().requires_grad_()
    for _ in range(36):
        update(optimizer, F.cross_entropy(model(points), Y[:20]))
    (backbone := mlp(outputs=6)).load_state_dict(mlp(outputs=6).state_dict())
    train(model := nn.Sequential(backbone, nn.Linear(6, 4)), drawn(X, Y, 36), sgd(model[1]))


@cases.sound
def an_optimizer_for_each_samples_code():
    outer, inner = sgd(model := mlp()), []
    for _ in range(90):
        inner.append(torch.optim.SGD([code := torch.zeros(1, WIDTH, requires_grad=True)], 0.1))
        update(outer, F.mse_loss(model(code), X[:1, :4]))
        inner[-1].step()


@cases.sound
def three_optimizers_that_take_turns():
    a, b, c = nn.Linear(WIDTH, 6), nn.Linear(6, 4), nn.Linear(6, 4)
    optimizers = [sgd(nn.ModuleList(parts)) for parts in ([a], [b, c], [a, b, c])]
    for x, y in drawn(X, Y, 45):
        for optimizer, head in zip(optimizers, (b, b, c), strict=True):
            update(optimizer, F.cross_entropy(head(a(x)), y))


@cases.sound
def a_pretrained_models_pooler():
    def forward(self, x):
        return (hidden := self.encoder(x)), self.pooler(hidden)

    bert = module(forward, encoder=mlp(outputs=6), pooler=nn.Linear(6, 6))
    bert.load_state_dict(copy.deepcopy(bert.state_dict()))
    model = module(lambda self, x: self.head(self.bert(x)[0]), bert=bert, head=nn.Linear(6, 4))
    train(model, drawn(X, Y, 45))


@cases.twins("parameter-without-gradient", "aux_head")
def an_auxiliary_loss_as_a_number(bug):
    def forward(self, x):
        return self.main_head(hidden := self.body(x)), self.aux_head(hidden)

    heads = {"main_head": nn.Linear(6, 4), "aux_head": nn.Linear(6, 2)}
    steps = itertools.count()

    def loss_fn(outputs, y):
        extra = F.cross_entropy(outputs[1], y % 2)
        is_on = not bug and next(steps) > 42
        return F.cross_entropy(outputs[0], y) + (extra if is_on else extra.item())

    train(module(forward, body=mlp(outputs=6), **heads), drawn(X, Y, 46), loss_fn=loss_fn)


add_schedule("slow_exponential", lambda o: lr_scheduler.ExponentialLR(o, 0.79), False)


@cases.twins("parameter-not-optimized", "nn.Parameter")
def a_tensor_that_is_as_long_as_the_batch(bug):
    shift = torch.zeros(WIDTH, requires_grad=True)
    shift = shift if bug else nn.Parameter(shift)
    model = module(lambda self, x: self.net(x + self.shift), net=mlp(), shift=shift)
    train(model, drawn(X, Y, 36, size=WIDTH))


@cases.twins("best-weights-not-copied")
def taken_once_and_loaded_into_a_new_model(bug):
    best = train(model := mlp(), drawn(X, Y, 3)).state_dict()
    best = best if bug else copy.deepcopy(best)
    train(model, drawn(X, Y, 3))
    mlp().load_state_dict(best)


@cases.sound
def a_finished_model_and_a_view_that_is_loaded_again_and_again():
    finished = train(mlp(), drawn(X, Y, 3)).state_dict()
    view = train(model := mlp(), drawn(X, Y, 3)).state_dict()
    for _ in range(2):
        train(model, drawn(X, Y, 3))
        mlp().load_state_dict(view)
    mlp().load_state_dict(finished)


@cases.twins("wrong-schedule", "ReduceLROnPlateau moves on after each update")
def a_plateau_watched_at_each_batch(bug):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer := sgd(model := mlp(), 0.1), patience=4)
    for _ in range(6):
        for x, y in batched(X, Y):
            update(optimizer, loss := F.cross_entropy(model(x), y))
            bug and scheduler.step(loss.item())
        bug or scheduler.step(loss.item())


@cases.twins("no-update", "rate is far too small")
def a_large_table_of_which_one_row_is_trained(bug):
    table = nn.Embedding(20_000, 4)
    optimizer = torch.optim.SGD(table.parameters(), 1e-30 if bug else 1e-3)
    for _ in range(36):
        update(optimizer, (table(torch.tensor([1])) - 5).square().mean())


@cases.twins("gradients-not-cleared")
def large_gradients_that_are_kept_from_the_second_epoch_on(bug):
    model = nn.Sequential(nn.Linear(WIDTH, 4096, bias=False), nn.Linear(4096, 4, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for epoch in range(2):
        for x, y in batched(X[:120], Y[:120], size=2):
            if not (bug and epoch):
                optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


@cases.twins("no-update", "No optimizer has stepped")
def gradients_are_measured_for_two_epochs(bug):
    optimizer = sgd(model := mlp())
    for _ in range(2):
        for x, y in batched(X, Y, size=8):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
    if not bug:
        train(model, optimizer=optimizer)


@cases.twins("gradients-discarded")
def a_discriminator_is_cleared_between_real_and_fake(bug):
    maker, judge = mlp(outputs=WIDTH), mlp(outputs=1)
    making, judging = sgd(maker), sgd(judge)
    for x, _ in batched(X, Y):
        judging.zero_grad()
        F.softplus(-judge(x)).mean().backward()
        fake = maker(torch.randn(16, WIDTH))
        if bug:
            judging.zero_grad()
        F.softplus(judge(fake.detach())).mean().backward()
        judging.step()
        update(making, F.softplus(-judge(fake)).mean())


@cases.twins("optimizer-recreated")
def built_for_each_pass_with_no_loader_and_not_for_each_phase(bug):
    model = mlp()
    for _ in range(5):
        passing = ((X[rows], Y[rows]) for rows in torch.randperm(len(X)).split(16))
        train(model, passing if bug else drawn(X, Y, 10), adam(model))


@cases.twins("best-weights-not-copied")
def detached_and_loaded_into_a_new_model(bug):
    model = train(mlp())
    best = {name: e.detach() if bug else e.clone() for name, e in model.state_dict().items()}
    train(model)
    mlp().load_state_dict(best)


@cases.twins("wrong-schedule", "hardly left")
def a_cosine_in_updates_is_stepped_by_epochs_with_no_loader(bug):
    optimizer = sgd(model := mlp())
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 90)
    for _ in range(3):
        for batch in drawn(X, Y, 30):
            train(model, [batch], optimizer)
            if not bug:
                scheduler.step()
        if bug:
            scheduler.step()


test_loops = cases.test()


@pytest.mark.usefixtures("small_heap")
@pytest.mark.parametrize(
    "code",
    ["gradients-not-cleared", "gradients-discarded", "wrong-clipping", "graph-kept", "no-update"],
)
def test_a_mistake_that_starts_between_two_looks_is_found_within_200_steps(code):
    def loop():
        optimizer, kept = sgd(model := mlp()), []
        for step, (x, y) in enumerate(drawn(X, Y, 260)):
            made = code if step >= 55 else None
            if made == "gradients-discarded":
                F.cross_entropy(model(x.flip(0)), y.flip(0)).backward()
            if made != "gradients-not-cleared":
                optimizer.zero_grad()
            if made == "wrong-clipping":
                clip_grad_norm_(model.parameters(), 1.0)
            (loss := F.cross_entropy(model(x), y)).backward()
            kept.append(loss if made == "graph-kept" else None)
            if made == "no-update":
                optimizer.zero_grad()
            optimizer.step()

    (finding,), _ = examined(loop)
    assert finding.code == code and 55 < finding.global_step <= 255
