"""Loops as people write them go on exactly, or say why not."""

import contextlib
import io
from itertools import islice

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import olympus_obs as oo

pytestmark = pytest.mark.filterwarnings("error::olympus_obs.ObserverWarning")


class Killed(Exception):
    pass


def trace(folder, loop, kills=(), **options):
    """What `loop` notes in each step, over a run that is killed before the given batches."""
    notes = []
    for attempt, kill in enumerate([*kills, None]):
        torch.manual_seed(attempt)
        checkpointer = oo.Checkpointer(folder, {}, on_change="ignore")
        obs = oo.ObserverList(checkpointer.every(global_step=1))

        def note(item, kill=kill):
            if len(notes) + 1 == kill:
                raise Killed
            notes.append(item)

        with pytest.raises(Killed) if kill else contextlib.nullcontext():
            loop(obs, note, **options)
    return notes


def shuffled(kind=DataLoader, size=4, **options):
    return kind(range(10), size, shuffle=True, **options)


LOADERS = {
    "plain": shuffled,
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "stateful": lambda: shuffled(StatefulDataLoader),
    "list": lambda: [torch.tensor([n]) for n in range(3)],
}


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("accumulate", [None, 2])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_steps_go_round_a_loader_as_a_plain_loop_does(tmp_path, make, accumulate):
    def loop(obs, note):
        for step, taken in obs.steps(8, make(), accumulate=accumulate):
            note((step, [b.tolist() for b in (taken if accumulate else [taken])], torch.rand(1)))

    torch.manual_seed(0)
    loader = make()
    stream = (batch.tolist() for _ in range(9) for batch in loader)
    plain = [(n, list(islice(stream, accumulate or 1)), torch.rand(1)) for n in range(1, 9)]
    assert trace(tmp_path, loop, kills=[2, 4, 5, 7]) == plain


def test_steps_go_on_with_another_batch_size_from_the_end_of_a_round(tmp_path):
    def batches(steps, size):
        obs = oo.ObserverList(oo.Checkpointer(tmp_path, {}, on_change="ignore"))
        return [batch.tolist() for _, batch in obs.steps(steps, DataLoader(range(4), size))]

    assert batches(2, 2) + batches(4, 3) == [[0, 1], [2, 3], [0, 1, 2], [3]]


class Curriculum(torch.utils.data.Dataset):
    size = 1

    def set_epoch(self, epoch):
        self.size = 2 + epoch

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


def test_a_dataset_that_grows_with_its_epoch_is_no_change(tmp_path):
    def train(kill_at=None):
        obs = oo.ObserverList(oo.Checkpointer(tmp_path, {}).every(global_step=1))
        loader = DataLoader(Curriculum())
        for _ in obs.epochs(3):
            for _ in obs.batches(loader):
                if obs.clock.global_step == kill_at:
                    raise Killed
        return obs.clock.global_step

    with pytest.raises(Killed):
        train(kill_at=6)
    assert train() == 2 + 3 + 4


@pytest.mark.parametrize("kill_at", [3, 4, 6, 7])
@pytest.mark.parametrize("unit", ["epochs", "steps"])
def test_loops_that_follow_each_other_resume_in_any_of_them(tmp_path, unit, kill_at):
    def train(folder, kill_at=None):
        torch.manual_seed(0)
        seen = []
        checkpointer = oo.Checkpointer(folder, {"seen": seen}).every(global_step=1, epoch=1)
        obs, loader = oo.ObserverList(checkpointer), shuffled()
        for epochs in (1, 2, 3):
            seen.append(torch.rand(1).item())  # As a script changes the rate between its phases.
            in_epochs = (batch for _ in obs.epochs(epochs) for batch in obs.batches(loader))
            in_steps = (batch for _, batch in obs.steps(3 * epochs, loader))
            for batch in in_epochs if unit == "epochs" else in_steps:
                if obs.clock.global_step == kill_at:
                    raise Killed
                seen.append(batch.tolist())
        return seen

    with pytest.raises(Killed):
        train(tmp_path / "killed", kill_at)
    assert train(tmp_path / "killed") == train(tmp_path / "whole")


@pytest.mark.parametrize("loader", [[], iter(range(2))])
def test_steps_refuse_a_loader_that_runs_dry(loader):
    with pytest.raises(ValueError, match="empty or exhausted"):
        list(oo.ObserverList().steps(3, loader))


def labelled(*labels):
    return torch.zeros(len(labels)), torch.tensor(labels)


def test_each_micro_batch_has_its_own_targets_even_after_a_skip():
    obs = oo.ObserverList(oo.Accuracy(), oo.Loss())
    for _, batches in obs.steps(2, [labelled(0), labelled(1, 1), labelled(2, 2, 2)], accumulate=3):
        for x, y in batches:
            if len(x) != 2:
                obs.record(predictions=y, loss=float(len(x)), update=False)
    assert obs.value() == {"accuracy": 1.0, "loss": 2.5}
    assert (obs.clock.global_step, obs.clock.samples) == (2, 8)


def test_a_loss_for_the_whole_update_weighs_all_its_samples():
    obs = oo.ObserverList(oo.Loss())
    for step, _ in obs.steps(2, [labelled(0), labelled(1, 1), labelled(2, 2, 2)], accumulate=2):
        obs.record(loss=7.0 * step)
    assert (obs.value(), obs.clock.samples) == ({"loss": (7 * 3 + 14 * 4) / 7}, 7)


def test_start_or_resume_before_steps_is_silent(tmp_path):
    def loop(obs, note):
        obs.start_or_resume()
        for step in obs.steps(4):
            note(step)

    assert trace(tmp_path, loop, [3]) == [1, 2, 3, 4]


def epochs_over(wrap, epochs=3):
    def loop(obs, note):
        for _ in obs.epochs(epochs):
            for batch in wrap(obs):
                obs.record(batch_size=1)
                note(torch.as_tensor(batch).tolist())

    return loop


def test_a_limit_counts_from_the_start_of_the_epoch(tmp_path):
    loop = epochs_over(lambda obs: obs.batches(shuffled(size=1), limit=5))
    notes = trace(tmp_path / "whole", loop)
    assert len(notes) == 15
    assert trace(tmp_path / "killed", loop, [6, 9]) == notes


def test_islice_in_a_helper_is_told_of_the_limit(tmp_path):
    with pytest.warns(oo.ObserverWarning, match="count of islice.*limit=n"):
        trace(tmp_path, epochs_over(lambda obs: islice(obs.batches(range(10)), 5)))


def test_tqdm_on_either_side(tmp_path):
    def bar(iterable):
        return tqdm(iterable, file=io.StringIO())

    loader = LOADERS["own generator"]
    whole = trace(tmp_path / "whole", epochs_over(lambda obs: obs.batches(loader())))
    assert trace(tmp_path / "in", epochs_over(lambda o: o.batches(bar(loader()))), [5]) == whole
    assert trace(tmp_path / "out", epochs_over(lambda o: bar(o.batches(loader()))), [5]) == whole
    obs = oo.ObserverList()
    assert [bar(obs.batches(each, limit=2)).total for each in (loader(), iter([]))] == [2, None]


@pytest.mark.parametrize("workers", [0, 1])
def test_another_batch_size_goes_on_at_the_same_sample(tmp_path, workers):
    sizes = iter([4, 16, 16, 4])

    def loop(obs, note):
        loader = DataLoader(range(64), next(sizes), shuffle=True, num_workers=workers)
        epochs_over(lambda obs: obs.batches(loader), epochs=1)(obs, note)

    notes = trace(tmp_path / "killed", loop, [4, 5])
    assert list(map(len, notes)) == [4, 4, 4, 16, 16, 16, 4]
    assert sum(notes, []) == sum(trace(tmp_path / "whole", loop), [])  # noqa: RUF017


def test_another_batch_size_warns_with_a_batch_sampler_of_ones_own(tmp_path):
    class Own(BatchSampler):
        pass

    sizes = iter([2, 4])

    def wrap(obs):
        sampler = Own(RandomSampler(range(16)), next(sizes), False)
        return obs.batches(DataLoader(range(16), batch_sampler=sampler))

    with pytest.warns(oo.ObserverWarning, match="2 batches of 2 .* now 4"):
        trace(tmp_path, epochs_over(wrap, epochs=1), [3])


class Stream(IterableDataset):
    """It keeps its epoch under the given name."""

    def __init__(self, name):
        self.name = name
        setattr(self, name, 0)

    def set_epoch(self, epoch):
        setattr(self, self.name, epoch)

    def __iter__(self):
        return iter([getattr(self, self.name)] * 2)


@pytest.mark.parametrize("name", ["epoch", "seed"])
@pytest.mark.parametrize("kills", [[], [2], [3], [4, 5]])
@pytest.mark.parametrize("first", [None, 0, 1, 50])
def test_a_datasets_epoch_is_set_unless_the_loop_sets_it(tmp_path, name, kills, first):
    def setting(obs, note):
        loader = DataLoader(Stream(name))
        for epoch in obs.epochs(3):
            loader.dataset.set_epoch(first + epoch - 1)
            for batch in obs.batches(loader):
                note(batch.item())

    def leaving(obs, note):
        loader = DataLoader(Stream(name))
        for _ in obs.epochs(3):
            for batch in obs.batches(loader):
                note(batch.item())

    notes = trace(tmp_path, leaving if first is None else setting, kills)
    assert notes == [(first or 0) + epoch for epoch in (0, 0, 1, 1, 2, 2)]


def test_steps_set_the_epoch_of_each_round(tmp_path):
    def loop(obs, note):
        for _, batch in obs.steps(5, DataLoader(Stream("epoch"))):
            note(batch.item())

    assert trace(tmp_path, loop, [4]) == [0, 0, 1, 1, 2]


def accumulating(folder, epochs, batches, *, skip=None, kill=None, flush=False):
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    objects = {"model": model, "optimizer": optimizer}
    obs = oo.ObserverList(oo.Checkpointer(folder, objects).every(global_step=1))

    def update():
        optimizer.step()
        optimizer.zero_grad()

    for _ in obs.epochs(epochs):
        for x in obs.batches(torch.arange(float(batches))[:, None]):
            number = obs.clock.batches + 1
            if number == kill:
                return None
            if number == skip:
                continue
            model(x).square().backward()
            if number % 4:
                obs.record(update=False)
            else:
                update()
        if flush:
            update()
    return obs.clock.global_step, model.weight.item()


def test_a_skipped_micro_batch_is_no_update(tmp_path):
    whole = accumulating(tmp_path / "whole", 1, 12, skip=6)
    accumulating(tmp_path / "killed", 1, 12, skip=6, kill=7)
    assert accumulating(tmp_path / "killed", 1, 12, skip=6) == whole
    assert whole[0] == 3


@pytest.mark.parametrize(("batches", "flush"), [(11, False), (11, True), (12, False)])
def test_a_run_is_extended_exactly_wherever_it_ended(tmp_path, batches, flush):
    accumulating(tmp_path / "parts", 1, batches, flush=flush)
    whole = accumulating(tmp_path / "whole", 2, batches, flush=flush)
    assert accumulating(tmp_path / "parts", 2, batches, flush=flush) == whole


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("by_steps", [False, True])
def test_an_interrupted_cell_can_be_run_again(guarded, by_steps):
    def cell(obs, loader, seen, interrupt_at=None):
        def work(batch):
            if len(seen) == interrupt_at:
                raise KeyboardInterrupt
            seen.append((batch.item(), torch.rand(1)))

        with obs if guarded else contextlib.nullcontext():
            if by_steps:
                for _, batch in obs.steps(32, loader):
                    work(batch)
                return
            for _ in obs.epochs(4):
                for batch in obs.batches(loader):
                    work(batch)

    whole, seen, loader = [], [], DataLoader(range(8), shuffle=True)
    torch.manual_seed(0)
    cell(oo.ObserverList(), loader, whole)
    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt):
        cell(obs := oo.ObserverList(), loader, seen, interrupt_at=13)
    cell(obs, loader, seen)
    assert (seen, obs.clock.global_step) == (whole, 32)
