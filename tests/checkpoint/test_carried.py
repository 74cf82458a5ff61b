"""A resume that would start one of the loop's variables anew is refused, and no other is."""

import contextlib
import copy
import itertools
import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import olympus_obs as oo
from tests.checkpoint.test_changes import contents_of
from tests.jobs import Killed

COUNT = 0


class Job:
    """It is killed in the batch `kill_at`. With no directory, it is the unbroken reference."""

    def __init__(self, directory=None, kill_at=None, logs=False, **options):
        torch.manual_seed(0)
        self.model, self.kill_at, self.state = nn.Linear(1, 1), kill_at, {"step": 0}
        self.sgd, self.seen, self.average = torch.optim.SGD(self.model.parameters(), 0.1), 0, []
        objects = {"model": self.model, "sgd": self.sgd, "state": self.state, "avg": self.average}
        saving = [oo.Checkpointer(directory, objects, **options)] if directory else []
        saving = [each.every(global_step=2, epoch=1) for each in saving]
        self.obs = oo.ObserverList(*saving, *([oo.Logger(directory)] if logs else []))

    def train(self, x, rate=None):
        if self.obs.clock.batches + 1 == self.kill_at:
            raise Killed
        if rate is not None:
            self.sgd.param_groups[0]["lr"] = rate
        self.sgd.zero_grad()
        loss = (self.model(torch.ones(1)) - x).square()
        loss.backward()
        self.sgd.step()
        return loss.item()

    def warm_up(self, x):
        self.seen += 1
        self.train(x, self.seen / 100)

    def count(self, x):
        self.seen += 1
        return {"x": x / 2, "seen": self.seen}


def weights_after(loop, directory=None, kills=(), **options):
    for kill_at in (*kills, None):
        job = Job(directory, kill_at, **options)
        with pytest.raises(Killed) if kill_at else contextlib.nullcontext():
            loop(job.obs, job)
    return [each.item() for each in (*job.model.parameters(), *job.average)]


def in_the_loop(obs, job):
    step = 0
    for _ in obs.epochs(3):
        for x in obs.batches(range(5)):
            step += 1
            if step < 9:
                for group in job.sgd.param_groups:
                    group["lr"] = step / 90
            job.train(x)


def on_self(obs, job):
    for _ in obs.epochs(3):
        for x in obs.batches(range(5)):
            job.warm_up(x)


def next_rate():
    global COUNT
    COUNT += 1
    return 0.1 / COUNT


def in_a_global(obs, job):
    global COUNT
    COUNT = 0
    for _ in obs.steps(15):
        job.train(1.0, rate=next_rate())


def in_a_closure(obs, job):
    def noise():
        scale = 1.0

        def draw():
            nonlocal scale
            scale *= 0.9
            return scale

        return draw

    draw = noise()
    for _, x in obs.steps(15, range(5)):
        job.train(x + draw())


def through_the_epochs_function(obs, job):
    def one_epoch(step):
        for x in obs.batches(range(5)):
            job.train(x, min(step / 100, 0.1))
            step += 1
        return step

    done = 0
    for _ in obs.epochs(3):
        done = one_epoch(done)


def in_a_dict_that_is_not_saved(obs, job):
    settings = {"rate": 0.1}
    for epoch in obs.epochs(3):
        for x in obs.batches(range(5)):
            job.train(x, settings["rate"])
        if epoch > 0 and obs.clock.global_step > 0:
            settings["rate"] /= 2


def at_another_pace(obs, job):
    count, every = 0, 4
    for _ in obs.epochs(3):
        for x in obs.batches(range(5)):
            count += 1
            if count % every == 0:
                x = -x
            job.train(x)


def under_a_condition_that_starts_false(obs, job):
    last = None
    for _, x in obs.steps(15, range(5)):
        if last is not None:
            for g in job.sgd.param_groups:
                g["lr"] = last / 100
        job.train(x)
        last = x + 1


def in_the_branch_that_an_option_picks(obs, job, flat=False):
    for _, x in obs.steps(15, range(5)):
        job.seen += 1
        if flat:  # noqa: SIM108
            y = x
        else:
            y = x / job.seen
        job.train(y)


def in_a_tensor(obs, job):
    baseline = torch.zeros(1)
    for _, x in obs.steps(15, range(5)):
        baseline = 0.9 * baseline + 0.1 * x
        job.train(x - baseline)


def in_an_iterator(obs, job):
    def endless(loader):
        while True:
            yield from loader

    batches = endless(DataLoader(range(5)))
    for _ in obs.steps(15):
        job.train(next(batches))


def in_a_buffer(obs, job):
    replay = []
    for step in obs.steps(15):
        replay.append(step)
        job.train(replay[torch.randint(len(replay), ())])


def in_a_property(obs, job):
    class Annealer:
        steps = 0

        def step(self):
            self.steps += 1

        @property
        def weight(self):
            return min(1, self.steps / 20)

    annealer = Annealer()
    for _, x in obs.steps(15, range(5)):
        job.train(x * annealer.weight)
        annealer.step()


def in_a_layers_setting(obs, job):
    dropout = nn.Dropout(0.5)
    for _, x in obs.steps(15, range(5)):
        job.train(dropout(torch.tensor(x + 1.0)))
        dropout.p *= 0.9


def in_a_scheduler(obs, job):
    schedule = torch.optim.lr_scheduler.StepLR(job.sgd, 4)
    for _, x in obs.steps(15, range(5)):
        job.train(x)
        schedule.step()


def in_a_second_model_and_optimizer(obs, job):
    head = nn.Linear(1, 1)
    adam = torch.optim.Adam(head.parameters())
    for _, x in obs.steps(15, range(5)):
        job.train(head(torch.ones(1)) + x)
        adam.step()


def in_a_scaler(obs, job):
    scaler = torch.amp.GradScaler("cpu")
    for _, x in obs.steps(15, range(5)):
        scaler.scale(job.model(torch.ones(1))).backward()
        scaler.step(job.sgd)
        scaler.update()
        job.train(x)


def by_enumerate(obs, job):
    for i, _ in enumerate(obs.epochs(3)):
        for x in obs.batches(range(5)):
            job.train(x, 0.1 / (1 + i))


def by_zip(obs, job):
    for _, x in zip(obs.steps(15), itertools.cycle(range(5))):
        job.train(x)


def in_a_module(obs, job):
    ema = copy.deepcopy(job.model)
    for _, x in obs.steps(15, range(5)):
        job.train(x)
        ema.weight.data.lerp_(job.model.weight.data, 0.5)


def in_an_object(obs, job):
    class MovingAverage:
        def __init__(self):
            self.values = {"weight": job.model.weight.detach().clone()}

        def update(self):
            self.values["weight"].lerp_(job.model.weight.data, 0.5)

    own = SimpleNamespace(smooth=MovingAverage())
    for _, x in obs.steps(15, range(5)):
        job.train(x)
        own.smooth.update()


@pytest.mark.parametrize(
    ("loop", "name"),
    [
        (in_the_loop, "'step'"),
        (on_self, "'job.seen'"),
        (in_a_global, "'COUNT'"),
        (in_a_closure, "'draw.scale'"),
        (through_the_epochs_function, "'done'"),
        (in_a_dict_that_is_not_saved, "'settings.rate'"),
        (at_another_pace, "'count'"),
        (under_a_condition_that_starts_false, "'last'"),
        (in_the_branch_that_an_option_picks, "'job.seen'"),
        (in_a_tensor, "'baseline'"),
        (in_an_iterator, "'batches'"),
        (in_a_buffer, "'replay'"),
        (in_a_property, "'annealer.steps'"),
        (in_a_layers_setting, "'dropout.p'"),
        (in_a_scheduler, "'schedule'|scheduler StepLR"),
        (in_a_second_model_and_optimizer, "'adam' and the weights 'head'|optimizer Adam"),
        (in_a_scaler, "'scaler'|the GradScaler"),
        (by_enumerate, "'i' from enumerate"),
        (by_zip, "'x' from zip"),
        (in_a_module, "weights 'ema'"),
        (in_an_object, "weights 'own.smooth'"),
    ],
)
def test_what_a_resume_would_start_anew_is_named_at_once_and_refused(tmp_path, recwarn, loop, name):
    with pytest.raises(ValueError, match=name):
        weights_after(loop, tmp_path, [7])
    assert any(re.search(name, str(each.message)) for each in recwarn)


@pytest.mark.filterwarnings("ignore:The loop changes")
@pytest.mark.parametrize("loop", [in_the_loop, in_a_tensor])
def test_the_refusal_leaves_the_folder_as_it_was(tmp_path, loop):
    job = Job(tmp_path, 8, logs=True)
    with pytest.raises(Killed), contextlib.ExitStack() as stack:
        stack.push(job.obs)
        loop(job.obs, job)
    before = contents_of(tmp_path)
    with pytest.raises(ValueError, match="would start anew"):
        weights_after(loop, tmp_path, logs=True)
    assert contents_of(tmp_path) == before


def test_the_refusal_can_be_overruled_and_spares_a_finished_run(tmp_path):
    with pytest.warns(oo.ObserverWarning, match="'step'"):
        inexact = weights_after(in_the_loop, tmp_path, [7], on_change="warn")
        assert weights_after(in_the_loop, tmp_path) == inexact != weights_after(in_the_loop)


def for_printing_only(obs, job):
    history, ema_loss = [], torch.zeros(1)
    for i, _ in enumerate(obs.epochs(3)):
        for x in obs.batches(range(5)):
            batch = job.count(x)
            history.append(job.train(batch["x"]))
            ema_loss = 0.9 * ema_loss + history[-1]
            if batch["seen"] % 100 == 0:
                print(i, ema_loss)
        job.sgd.param_groups[0]["lr"] = 0.1 / (1 + history[-1])


def with_records_that_are_named_like_settings(obs, job):
    step, history, log = 0, {"lr": []}, SimpleNamespace(data=[])
    for _, x in obs.steps(15, range(5)):
        log.data.append(job.train(x))
        history["lr"].append(job.sgd.param_groups[0]["lr"])
        step += 1  # noqa: SIM113
        if step % 5 == 0:
            row = {}
            row["lr"] = log.lr = history["lr"][-1]


def with_options_that_are_switched_off(obs, job):
    step, args, profiler = 0, SimpleNamespace(warm_up=0, anneal=False, policy="flat"), None

    def weight(step):
        if not args.anneal:
            return 1
        return step

    for _, x in obs.steps(15, range(5)):
        step += 1  # noqa: SIM113
        if step < args.warm_up:
            job.sgd.param_groups[0]["lr"] = step / args.warm_up
        else:
            job.sgd.param_groups[0]["lr"] = 0.05
        if args.policy == "poly":
            x = x / step
        job.train(x * weight(step) * (step if args.anneal else 1))
        if profiler is not None and step < 10:
            profiler.step()


def with_a_count_beside_the_result(obs, job):
    step = 0
    for _, x in obs.steps(15, range(5)):
        step += 1  # noqa: SIM113
        batch = SimpleNamespace(x=x, step=step)
        job.train(batch.x)


def with_labels_that_are_refilled(obs, job):
    label = torch.zeros(1)
    for _, x in obs.steps(15, range(5)):
        label.data.resize_(1).fill_(x)
        job.train(label)
        label.fill_(1)
        job.train(label)


def with_conversions_and_a_wrapped_module(obs, job):
    class Printing(nn.Module):
        def forward(self, x, step):
            print(step)
            return x

    step, table, wrapped = 0, [1.0, 2.0, 3.0, 4.0, 5.0], nn.DataParallel(Printing())
    for _ in obs.epochs(3):
        if job.model(torch.ones(1)) < 9:
            job.model = job.model.cpu().train()
        for x in obs.batches(range(5)):
            step += 1
            table = torch.as_tensor(table).to("cpu")
            job.train(wrapped(table[x], step))


def from_the_clock(obs, job):
    step = obs.start_or_resume().global_step
    for _ in obs.epochs(3):
        for x in obs.batches(range(5)):
            step += 1
            job.train(x, step / 100)


def among_the_objects(obs, job):
    state = job.state
    job.average.append(torch.zeros(1))
    for _ in obs.epochs(3):
        for x in obs.batches(range(5)):
            state["step"] += 1
            job.train(x, state["step"] / 100)
            job.average[0].lerp_(job.model.bias.data, 0.5)


def in_step_with_the_saves(obs, job):
    count, teacher = 0, nn.Linear(1, 1)
    for _, x in obs.steps(14, range(5)):
        count += 1  # noqa: SIM113
        job.train(teacher(torch.ones(1)).item() if count % 2 else x)


def with_a_copy_that_is_renewed_before_its_use(obs, job):
    target, old = {"boxes": torch.rand(3, 4)}, SimpleNamespace(teacher=copy.deepcopy(job.model))
    for _, x in obs.steps(15, range(5)):
        target["boxes"] = torch.rand(3, 4)
        old.teacher.load_state_dict(job.model.state_dict())
        job.train(x + old.teacher(torch.ones(1)).item() * target["boxes"].mean() / 9)


def with_a_count_that_goes_round_in_each_epoch(obs, job):
    for _ in obs.epochs(3):
        i = 0
        for x in obs.batches(range(5)):
            job.train(x if i % 3 else -x)
            i += 1  # noqa: SIM113


def with_a_stream_that_counts_its_passes(obs, job):
    class Stream(IterableDataset):
        def __init__(self):
            self.passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(range(self.passes, self.passes + 5))

    loader = DataLoader(Stream())
    for _ in obs.epochs(3):
        for x in obs.batches(loader):
            job.train(x)


def with_buffers_that_are_refilled(obs, job):
    rows, total = [], torch.zeros(1)
    for _, x in obs.steps(15, range(5)):
        rows.clear()
        total.zero_()
        for part in (x, 1):
            rows.append(part)
            total += part
        job.train(total / len(rows))


def with_caches(obs, job):
    held = SimpleNamespace(mask=None, table=None)

    def table():
        if held.table is not None:
            return held.table
        held.table = torch.arange(5.0) + 2
        return held.table

    for _, x in obs.steps(15, range(5)):
        if held.mask is None:
            held.mask = torch.tensor(0.5)
        job.train(table()[x] * held.mask)


def from_an_endless_random_stream(obs, job):
    def draws():
        for _ in range(10**9):
            yield torch.rand(1)

    one, other = draws(), draws()
    for _, x in zip(obs.steps(15), one, strict=False):
        job.train(x + next(other))


@pytest.mark.parametrize(
    "loop",
    [
        for_printing_only,
        with_records_that_are_named_like_settings,
        with_options_that_are_switched_off,
        with_a_count_beside_the_result,
        with_labels_that_are_refilled,
        with_conversions_and_a_wrapped_module,
        from_the_clock,
        among_the_objects,
        in_step_with_the_saves,
        with_a_copy_that_is_renewed_before_its_use,
        with_a_count_that_goes_round_in_each_epoch,
        with_a_stream_that_counts_its_passes,
        with_buffers_that_are_refilled,
        with_caches,
        from_an_endless_random_stream,
    ],
)
def test_a_sound_loop_resumes_exactly_and_in_silence(tmp_path, loop):
    with warnings.catch_warnings(action="error"):
        assert weights_after(loop, tmp_path, [4, 7, 13]) == weights_after(loop)


def test_an_object_is_saved_through_its_vars(tmp_path):
    args = SimpleNamespace(step=0)
    job = Job()
    objects = {"model": job.model, "sgd": job.sgd, "args": vars(args)}
    obs = oo.ObserverList(saving := oo.Checkpointer(tmp_path, objects))
    with warnings.catch_warnings(action="error"):
        for _ in obs.steps(3):
            args.step += 1
            job.train(args.step)
    assert torch.load(saving.latest_path)["objects"]["args"] == {"step": 3}


def counts_in_a_method(obs, job):
    for _ in obs.epochs(3):
        job.seen = 0
        for x in obs.batches(range(5)):
            job.warm_up(x)


def keeps_the_last_batch(obs, job):
    for _ in obs.epochs(3):
        last = 0
        for x in obs.batches(range(5)):
            job.train((x + last) / 2)
            last = x


def labels_its_data_with_the_model(obs, job):
    for _ in obs.epochs(3):
        labels = [job.model(torch.tensor([x / 2])).item() for x in range(5)]
        for x in obs.batches(labels):
            job.train(x + 1)


def sets_the_rate_by_its_loss(obs, job):
    def one_epoch():
        total = 0
        for x in obs.batches(range(5)):
            total += job.train(x)
        return total / 5

    for _ in obs.epochs(3):
        loss = one_epoch()
        job.sgd.param_groups[0]["lr"] = 0.1 / (1 + loss)


@pytest.mark.parametrize(
    "loop",
    [
        counts_in_a_method,
        keeps_the_last_batch,
        labels_its_data_with_the_model,
        sets_the_rate_by_its_loss,
    ],
)
def test_an_epoch_that_cannot_be_resumed_is_saved_at_its_end(tmp_path, loop):
    with pytest.warns(oo.ObserverWarning, match="only between epochs"):
        assert weights_after(loop, tmp_path, [4, 10]) == weights_after(loop)
