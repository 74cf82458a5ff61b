"""Each mistake, made in several ways, gets its finding alone. Sound loops get none."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import olympus_obs as oo
from tests.runner.loops import dataset, epoch, evaluate, fit, gan, loader, network, sgd, update

pytestmark = pytest.mark.usefixtures("small_heap")
MISTAKES, SOUND = [], []


def mistake(code, says=""):
    def add(train):
        MISTAKES.append(pytest.param(code, says, train, id=f"{code}-{train.__name__}"))
        return train

    return add


def sound(train):
    SOUND.append(train)
    return train


def batches(epochs=4, **options):
    data = loader(shuffle=True, **options)
    for _ in range(epochs):
        yield from data


def by_hand(body, model=None, optimizer=None, epochs=4):
    model = model or network()
    optimizer = optimizer or sgd(model, 0.01)
    for step, (x, y) in enumerate(batches(epochs), 1):
        body(step, optimizer, F.cross_entropy(model(x), y))


@mistake("gradients-not-cleared", "test_findings.py, line")
def never_cleared():
    by_hand(lambda step, optimizer, loss: (loss.backward(), optimizer.step()))


@mistake("gradients-not-cleared")
def cleared_every_fourth_step():
    by_hand(lambda n, opt, loss: (loss.backward(), opt.step(), n % 4 or opt.zero_grad()))


@mistake("gradients-not-cleared", "Step 23")
def no_longer_cleared():
    by_hand(lambda n, opt, loss: (n > 20 or opt.zero_grad(), loss.backward(), opt.step()))


@mistake("gradients-not-cleared")
def one_of_two_models_cleared():
    model = nn.Sequential(network(outputs=6), network())
    by_hand(lambda _, opt, loss: (model[0].zero_grad(), loss.backward(), opt.step()), model)


def step_by_hand(model, keep):
    def body(step, optimizer, loss):
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.001 * parameter.grad
                if keep < 1:
                    parameter.grad *= keep

    by_hand(body, model, optimizer="none", epochs=1)


@mistake("gradients-not-cleared", "Set each .grad to None")
def never_cleared_with_no_optimizer():
    step_by_hand(network(), keep=1)


@sound
def momentum_kept_in_the_gradients():
    step_by_hand(network(), keep=0.9)


@sound
def cleared_in_other_ways():
    def body(step, optimizer, loss):
        for parameter in model.parameters() if step > 1 else ():
            parameter.grad.data.zero_()
        loss.backward()
        optimizer.step()

    by_hand(body, model := network())
    by_hand(lambda _, opt, loss: (loss.backward(), opt.step(), opt.zero_grad(set_to_none=False)))


@sound
def gradients_set_by_hand():
    def body(step, optimizer, loss):
        parameters = list(model.parameters())
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.copy_(gradient)
        optimizer.step()

    by_hand(body, model := network())


@mistake("no-update", "optimizer.step()")
def never_stepped():
    by_hand(lambda _, optimizer, loss: (optimizer.zero_grad(), loss.backward()))


@mistake("no-update", "optimizer.step()")
def neither_stepped_nor_cleared():
    by_hand(lambda _, optimizer, loss: loss.backward())


@mistake("no-update", "gone")
def cleared_before_the_step():
    by_hand(lambda _, optimizer, loss: (loss.backward(), optimizer.zero_grad(), optimizer.step()))


@mistake("no-update", "other tensors")
def optimizer_of_another_model():
    model = network()
    fit(copy.deepcopy(model), sgd(model))


@mistake("no-update", "rate is 0")
def rate_of_zero():
    fit(model := network(), sgd(model, 0.0))


@mistake("no-update", "rate is 0")
def warm_up_that_is_never_stepped():
    scheduler = lr_scheduler.LambdaLR(sgd(model := network()), lambda step: step / 10)
    fit(model, scheduler.optimizer)


@mistake("no-update", "Call loss.backward()")
def no_backward_pass():
    by_hand(lambda _, optimizer, loss: optimizer.step(), epochs=1)


@mistake("no-update", "cut off")
def loss_made_anew():
    by_hand(lambda _, optimizer, loss: update(optimizer, loss.detach().requires_grad_()))


@sound
def a_scheduler_wound_on():
    scheduler = lr_scheduler.StepLR(optimizer := sgd(network()), 30)
    for _ in range(60):
        optimizer.step()
        scheduler.step()


@sound
def no_reward_yet():
    by_hand(lambda step, optimizer, loss: update(optimizer, loss * (step > 45)))


@sound
def accumulation_with_a_scaler_that_skips():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100)

    def body(step, optimizer, loss):
        loss.register_hook(lambda gradient: gradient * 2.0**45 / 2.0**45)
        scaler.scale(loss / 4).backward()
        if step % 4 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    by_hand(body, epochs=8)
    assert scaler.get_scale() < 2.0**90


@sound
def one_update_an_epoch():
    model, data = network(), loader(512)
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        for x, y in data:
            (F.cross_entropy(model(x), y) / len(data)).backward()
        optimizer.step()


@sound
def warm_up_from_zero_and_a_slow_schedule():
    for schedule in (
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: epoch / 5),
        partial(lr_scheduler.StepLR, step_size=30),
    ):
        model = network()
        scheduler = schedule(optimizer := sgd(model))
        for _ in range(3):
            epoch(model, optimizer, loader(400))
            scheduler.step()


@sound
def a_second_order_optimizer_that_converges():
    model, (x, y) = nn.Linear(6, 3), dataset().tensors
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    for _ in range(80):
        optimizer.step(closure)


@sound
def no_optimizer():
    def body(step, optimizer, loss):
        model.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= 0.05 * parameter.grad

    by_hand(body, model := network(), optimizer="none")


@mistake("parameter-not-optimized", "2.weight and 2.bias in Sequential")
def head_replaced_late():
    optimizer = sgd(model := network())
    model[2] = nn.Linear(8, 3)
    fit(model, optimizer)


@mistake("parameter-not-optimized")
def second_model_forgotten():
    encoder, decoder = network(outputs=5), nn.Linear(5, 3)
    fit(lambda x: decoder(encoder(x)), sgd(decoder))


@mistake("parameter-not-optimized", "in Linear(in_features=6, out_features=6")
def layers_in_a_plain_list():
    layers, model = [nn.Linear(6, 6)], network()
    fit(lambda x: model(layers[0](x)), sgd(model))


@sound
def a_fixed_network_in_eval_mode():
    model, judge = network(outputs=6), network(nn.BatchNorm1d(8)).eval()
    fit(lambda x: judge(model(x)), sgd(model))


@sound
def an_input_is_optimized():
    model, image = network(), torch.zeros(6, requires_grad=True)
    fit(lambda x: model(x + image), torch.optim.Adam([image]))


@sound
def weights_that_are_stepped_in_a_wider_type():
    model = network().bfloat16()
    wide = nn.ParameterList(each.detach().float() for each in model.parameters())
    optimizer = sgd(wide, 0.001)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()).float(), y).backward()
        for narrow, each in zip(model.parameters(), wide, strict=True):
            each.grad = narrow.grad.float()
        optimizer.step()
        for narrow, each in zip(model.parameters(), wide, strict=True):
            narrow.data.copy_(each)


@sound
def tasks_that_take_turns_by_epoch():
    model = nn.Module()
    model.topic, model.mood = nn.Linear(6, 3), nn.Linear(6, 5)
    optimizer = sgd(model)
    for part in model.children():
        epoch(part, optimizer, loader(400))


@mistake("parameter-without-gradient", "0.weight and 0.bias")
def detached():
    model = network()
    fit(lambda x: model[2](model[0](x).detach()), sgd(model))


@mistake("parameter-without-gradient", "extra.weight")
def layer_left_out():
    model = nn.Linear(6, 3)
    model.extra = nn.Linear(3, 3)
    fit(model, epochs=2)


@sound
def frozen_backbone():
    backbone = network(nn.BatchNorm1d(8), nn.Dropout(), outputs=5).requires_grad_(False)
    model = nn.Sequential(backbone, nn.Linear(5, 3))
    backbone.eval()
    fit(model)
    fit(model.eval())


@sound
def experts_that_are_seldom_chosen():
    experts = nn.ModuleList([network() for _ in range(3)])
    fit(lambda x: experts[0](x), sgd(experts))
    choices = iter(range(1000))
    fit(lambda x: experts[next(choices) // 45](x), sgd(experts), epochs=8)


@sound
def a_target_network_and_growing_values():
    online = network(nn.Dropout(0.1))
    target, optimizer, (x, _) = copy.deepcopy(online), sgd(online, 0.001), dataset(16).tensors
    for step in range(80):
        with torch.no_grad():
            action = online(x).argmax(1, keepdim=True)
        update(optimizer, F.smooth_l1_loss(online(x)[:, :1], step + target(x).gather(1, action)))


@sound
def a_teacher_in_train_mode():
    student, teacher = network(), network(nn.BatchNorm1d(8), nn.Dropout())
    optimizer = sgd(student)
    for x, y in batches():
        with torch.no_grad():
            soft = teacher(x)
            F.cross_entropy(soft, y)
        update(optimizer, F.cross_entropy(student(x), soft.softmax(1)))


sound(gan)


@sound
def activation_checkpointing():
    model = network(nn.BatchNorm1d(8), nn.Dropout())
    for reentrant in (True, False):
        fit(
            lambda x, r=reentrant: checkpoint(model, x.requires_grad_(), use_reentrant=r),
            sgd(model),
        )


@mistake("training-in-eval-mode", "since step 14")
def left_in_eval_mode():
    optimizer = sgd(model := network(nn.Dropout()))
    for _ in range(2):
        epoch(model, optimizer, loader())
        evaluate(model.eval(), loader(seed=1))


@mistake("training-in-eval-mode", "batch normalization")
def never_in_train_mode():
    fit(network(nn.BatchNorm1d(8)).eval(), epochs=1)


@mistake("training-in-eval-mode", "LSTM has dropout")
def dropout_inside_a_recurrent_network():
    model = nn.LSTM(6, 3, num_layers=2, dropout=0.5, batch_first=True).eval()
    fit(lambda x: model(x[:, None])[0][:, 0], sgd(model), epochs=1)


@sound
def eval_mode_that_changes_nothing_or_is_for_a_part():
    fit(network(nn.Dropout(0.0)).eval())
    model = network(nn.BatchNorm1d(8))
    model[1].eval()
    fit(model)


@mistake("evaluating-in-train-mode", "dropout")
def validated_with_dropout():
    fit(model := network(nn.Dropout()), epochs=1)
    evaluate(model, loader(seed=1))


@mistake("evaluating-in-train-mode", "batch normalization")
def accuracy_alone_with_batch_normalization():
    fit(model := network(nn.BatchNorm1d(8)), epochs=1)
    with torch.inference_mode():
        sum((model(x).argmax(1) == y).sum() for x, y in loader(seed=1))


@mistake("evaluating-in-train-mode")
def evaluated_with_no_loader():
    optimizer = sgd(model := network(nn.Dropout()))
    for _ in range(3):
        epoch(model, optimizer, [dataset().tensors])
        evaluate(model, [dataset(seed=1).tensors])


@sound
def a_copy_is_evaluated_and_dropout_is_sampled():
    fit(model := network(nn.BatchNorm1d(8), nn.Dropout()))
    evaluate(copy.deepcopy(model).eval(), loader(seed=1))
    torch.optim.swa_utils.update_bn(loader(), copy.deepcopy(model))
    model.eval()[2].train()
    evaluate(model, loader(seed=1))


@sound
def monte_carlo_dropout_in_train_mode():
    fit(model := network(nn.Dropout()), epochs=1)
    evaluate(lambda x: sum(model(x) for _ in range(10)), loader(seed=1))


@sound
def statistics_adapted_to_new_data():
    fit(model := network(nn.BatchNorm1d(8)), epochs=1)
    model.eval()[1].train()
    evaluate(model, loader(seed=1))


@sound
def a_second_look_at_each_batch():
    optimizer = sgd(model := network(nn.Dropout()))
    for x, y in batches(2):
        update(optimizer, F.cross_entropy(model(x), y))
        evaluate(model, [(x, y)])


@mistake("wrong-loss-input", "softmax")
def softmax_before_cross_entropy():
    fit(network().append(nn.Softmax(1)), epochs=1, loss_fn=nn.CrossEntropyLoss())


@mistake("wrong-loss-input", "raw scores")
def nothing_before_nll_loss():
    fit(network(), epochs=1, loss_fn=F.nll_loss)


@mistake("wrong-loss-input", "sigmoid")
def sigmoid_before_logits():
    def loss_fn(scores, y):
        return F.binary_cross_entropy_with_logits(scores.sigmoid().squeeze(1), (y > 0).float())

    fit(network(outputs=1), epochs=1, loss_fn=loss_fn)


@sound
def the_right_inputs():
    fit(network().append(nn.LogSoftmax(1)), loss_fn=F.nll_loss)
    fit(network(), loss_fn=lambda scores, y: F.nll_loss((scores.softmax(1) + 1e-8).log(), y))
    fit(network(nn.Softmax(1)))


@mistake("same-order-each-epoch", "set_epoch")
def no_set_epoch():
    data = dataset()
    fit(network(), batches=DataLoader(data, 8, sampler=DistributedSampler(data, 1, 0)))


@mistake("same-order-each-epoch", "Seed")
def seeded_each_epoch():
    optimizer, data = sgd(model := network()), loader(shuffle=True)
    for _ in range(2):
        torch.manual_seed(0)
        epoch(model, optimizer, data)


@sound
def not_shuffled_or_trained_twice_from_one_seed():
    fit(network(), batches=loader())
    data = loader(shuffle=True)
    for _ in range(2):
        torch.manual_seed(0)
        fit(network(), epochs=1, batches=data)


@mistake("scheduler-not-stepped", "StepLR")
def scheduler_forgotten():
    scheduler = lr_scheduler.StepLR(sgd(model := network()), 1)
    fit(model, scheduler.optimizer, epochs=2)


@mistake("scheduler-not-stepped", "OneCycleLR")
def scheduler_forgotten_with_no_epochs():
    scheduler = lr_scheduler.OneCycleLR(sgd(model := network()), 0.1, total_steps=50)
    epoch(model, scheduler.optimizer, [dataset().tensors] * 50)


@mistake("scheduler-not-stepped")
def scheduler_dropped():
    lr_scheduler.ExponentialLR(optimizer := sgd(model := network()), 0.9)
    fit(model, optimizer)


@sound
def schedulers_that_wait_their_turn():
    optimizer = sgd(model := network())
    first, later = lr_scheduler.ConstantLR(optimizer, 1.0), lr_scheduler.StepLR(optimizer, 1)
    for number in range(5):
        epoch(model, optimizer, loader())
        (first if number < 4 else later).step()


@sound
def a_scheduler_that_starts_late():
    optimizer = sgd(model := network())
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for number in range(5):
        epoch(model, optimizer, loader())
        if number >= 3:
            scheduler.step()


def step_after_the_warm_up(scheduler, number):
    if number >= 3:
        scheduler.step()


@sound
def a_scheduler_that_a_function_starts_late():
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer := sgd(model := network()), 10)
    for number in range(5):
        epoch(model, optimizer, loader())
        step_after_the_warm_up(scheduler, number)


@mistake("scheduler-not-stepped")
def scheduler_forgotten_with_accumulation():
    scheduler = lr_scheduler.StepLR(optimizer := sgd(model := network()), 1)
    for number, (x, y) in enumerate(batches()):
        F.cross_entropy(model(x), y).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert scheduler.last_epoch == 0


@mistake("diverging")
def rate_raised():
    optimizer = sgd(model := network())
    fit(model, optimizer, epochs=1)
    optimizer.param_groups[0]["lr"] = 100
    fit(model, optimizer)


@mistake("diverging")
def regression_that_runs_away():
    model = nn.Linear(6, 3)
    fit(model, sgd(model, 2.0), 3, lambda scores, y: F.mse_loss(scores, F.one_hot(y, 3).float()))


@sound
def a_spike():
    by_hand(lambda step, optimizer, loss: update(optimizer, loss + 1000 * (20 < step < 26)))


@sound
def a_cross_entropy_that_starts_near_zero():
    """As that of MoCo does, before its queue is full."""
    optimizer = sgd(model := network(), 0.001)
    for step, (x, y) in enumerate(batches()):
        update(optimizer, F.cross_entropy(model(x) + 5 * F.one_hot(y, 3) * (step < 4), y))


@sound
def a_term_that_is_switched_on_late():
    by_hand(lambda n, opt, loss: update(opt, loss + (n > 20) * (loss.detach() * 100 + 0 * loss)))


@sound
def rollouts_whose_returns_grow():
    optimizer, (x, _) = sgd(model := network(), 0.001), dataset().tensors
    for number in range(4):
        rollout = TensorDataset(x, torch.full((len(x), 3), 1.0 + 30 * number))
        epoch(model, optimizer, DataLoader(rollout, 8), F.mse_loss)


@sound
def a_loss_that_is_maximized():
    fit(model := network(), torch.optim.Adam(model.parameters(), 0.1, maximize=True))


@mistake("not-finite", "nan at step 1 (")
def loss_not_finite_behind_a_scaler():
    scaler = torch.amp.GradScaler("cpu")

    def body(step, optimizer, loss):
        optimizer.zero_grad()
        scaler.scale(loss * math.nan).backward()
        scaler.step(optimizer)
        scaler.update()

    by_hand(body, epochs=1)


@mistake("not-finite", "By step 2, an update has put NaN or infinity into 2.bias")
def first_gradient_not_finite():
    model = network()
    by_hand(lambda _, opt, loss: update(opt, loss + (model[2].bias * 0).sqrt().sum()), model)


@mistake("not-finite", "nan at step 7")
def loss_not_finite():
    by_hand(lambda step, optimizer, loss: update(optimizer, loss * (math.nan if step == 7 else 1)))


@mistake("not-finite", "2.bias")
def last_gradient_not_finite():
    def body(step, optimizer, loss):
        update(optimizer, loss + ((model[2].bias * 0).sqrt().sum() if step == 13 else 0))

    by_hand(body, model := network(), epochs=1)


@sound
def a_mask_of_minus_infinity():
    model = network(outputs=4)
    model[2].bias.data[3] = -math.inf
    fit(model)


@pytest.mark.parametrize(("code", "says", "train"), MISTAKES)
def test_a_mistake_is_found_once(code, says, train):
    torch.manual_seed(0)
    health = oo.Health(ignore=["data-bound"])
    with pytest.warns(oo.ObserverWarning) as caught, oo.observe(oo.ObserverList(health)):
        train()
    assert [finding.code for finding in health.findings] == [code]
    (finding,) = health.findings
    said = [str(each.message) for each in caught if each.category is oo.ObserverWarning]
    assert said == [f"{code}: {finding.message}"]
    assert says in finding.message and finding.global_step <= 50


@pytest.mark.parametrize("train", SOUND)
def test_a_sound_loop_gets_no_finding(train):
    torch.manual_seed(0)
    health = oo.Health(ignore=["data-bound"])  # That one is tested on a clock of its own.
    with oo.observe(oo.ObserverList(health)):
        train()
    assert health.findings == []
