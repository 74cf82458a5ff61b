import contextlib
import io
import signal
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import olympus_obs as oo
from tests.jobs import Job, Killed, Noisy
from tests.metrics import built_ins
from tests.ranks import on_ranks
from tests.support import Timer, feed, pair, python, untimed_log

SIZES = pytest.mark.parametrize("size", [2, 3])


ENDING_JOB = """
import datetime, glob, sys, torch, torch.distributed as dist, olympus_obs as oo

def gloo_threads():
    return [path for path in glob.glob("/proc/self/task/*/comm") if "gloo" in open(path).read()]

def job(rank, folder, backend):
    # Another name for gloo, which is then taken for an accelerator's backend such as NCCL.
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
    timeout = datetime.timedelta(seconds=41)
    dist.init_process_group(backend, f"file://{folder}/{backend}", timeout, 2, rank)
    dist.new_group([0])
    checkpointer = oo.Checkpointer(f"{folder}/{backend}-run", {})
    whole = oo.ObserverList(oo.Loss(), checkpointer, distributed=True)
    part = oo.ObserverList(oo.Loss(), distributed=dist.new_group([0, 1]))
    for obs in (whole, part):
        for _ in obs.steps(2):
            obs.record(loss=10.0 * rank)
    assert oo.ranks.store_of(whole.ranks.group).timeout == timeout
    assert gloo_threads() or sys.platform != "linux"
    dist.destroy_process_group()
    assert gloo_threads() == [] and whole.value() == part.value() == {"loss": 5.0}

if __name__ == "__main__":
    for backend in ("gloo", "other"):
        torch.multiprocessing.start_processes(job, (sys.argv[1], backend), 2, start_method="fork")
"""


def test_a_job_with_groups_of_its_own_runs_and_leaves_no_thread_behind(tmp_path):
    (tmp_path / "job.py").write_text(ENDING_JOB)
    assert python(tmp_path / "job.py", tmp_path, timeout=90).returncode == 0


def shared(*observers, **options):
    return oo.ObserverList(*observers, distributed=True, **options)


@contextlib.contextmanager
def counting_collectives():
    calls, gather = [], dist.distributed_c10d.all_gather
    dist.distributed_c10d.all_gather = lambda *a, **k: calls.append(1) or gather(*a, **k)
    yield calls
    dist.distributed_c10d.all_gather = gather


def metrics_and_batches(regressing):
    kind = built_ins.REGRESSING if regressing else built_ins.CLASSIFYING | built_ins.WRAPPED
    return [make() for make in kind.values()], list(built_ins.batches(14, regressing))


def _uneven_epochs(rank, regressing):
    metrics, batches = metrics_and_batches(regressing)
    obs, size, seen = shared(*metrics, sync_every=2), dist.get_world_size(), []
    for epoch, own in enumerate([batches[rank:7:size], batches[7:] if rank == 1 else []], 1):
        feed(obs, *own).end_epoch(epoch)
        seen.append(obs.value())
    with counting_collectives() as calls:
        obs.sync()
    return seen, obs.clock.samples, len(calls)


@SIZES
@pytest.mark.parametrize("regressing", [False, True])
def test_every_metric_equals_that_of_one_process(size, regressing):
    first, *others = on_ranks(size, _uneven_epochs, regressing)
    assert all(other == first for other in others)
    seen, samples, collectives = first
    for values, part in zip(seen, (slice(7), slice(7, 14)), strict=True):
        metrics, batches = metrics_and_batches(regressing)
        expected = feed(oo.ObserverList(*metrics), *batches[part]).value()
        assert values.keys() == expected.keys()
        assert all(np.allclose(values[name], expected[name], 1e-6, 0) for name in values)
    assert (samples, collectives) == (sum(len(batch["targets"]) for batch in batches), 2)


def _hidden_collective(rank):
    obs = shared(oo.Loss(), oo.Accuracy())
    obs.start_train()
    if rank == 0:
        feed(obs, {"loss": 2} | pair([1], [1]))
        with counting_collectives() as calls:
            assert obs.value() == obs.report() == {"loss": 2, "accuracy": 1}
            assert (list(obs.state_dict()["Loss"]), calls) == (["rank0"], [])
    else:
        assert obs.value() == {}
    obs.sync()
    return obs.value()


def test_reading_never_communicates():
    assert on_ranks(2, _hidden_collective) == [{"loss": 2, "accuracy": 1}] * 2


def _validations(rank):
    results, size = {}, dist.get_world_size()
    for count in (5, 1):
        data = TensorDataset(torch.eye(2)[[0] * count], torch.tensor([0, 1, 1, 1, 1][:count]))
        loaders = {
            "sampler": DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False)),
            "shuffled": DataLoader(data, 2, sampler=DistributedSampler(data, drop_last=True)),
            "subset": DataLoader(Subset(data, range(rank, count, size)), 2),
            "whole": DataLoader(data, 2, True, generator=torch.Generator().manual_seed(rank)),
        }
        for name, loader in loaders.items():
            length = len(loader)
            obs = shared(oo.Validation(loader, oo.ConfusionMatrix(2)), task=nn.Identity())
            obs.end_epoch(1)
            results[name, count] = obs.value()["validation_confusion_matrix"]
            assert len(loader) == length
    return results


@SIZES
def test_validation_counts_every_sample_once(size):
    for results in on_ranks(size, _validations):
        assert results == {(name, n): [[1, 0], [n - 1, 0]] for name, n in results}


class ParallelJob(Job):
    def __init__(self, **options):
        super().__init__(**options)
        # Otherwise DDP regroups gradients after its first step, and three sums round differently.
        fixed = {"find_unused_parameters": dist.get_world_size() > 2}
        self.plain, self.model = self.model, DistributedDataParallel(self.model, **fixed)
        data = Noisy(20 * dist.get_world_size())
        self.loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        self.generator = torch.Generator().manual_seed(torch.initial_seed())

    def step(self, obs, x, y):
        return super().step(obs, x + torch.rand(1, generator=self.generator), y)

    def observers(self, directory, validate=True, background=False):
        data = Noisy(7, 0)
        loader = DataLoader(data, 3, sampler=DistributedSampler(data))
        validation = oo.Validation(loader, loss_fn=F.cross_entropy).every(global_step=4)
        objects = self.objects() | {"generator": self.generator}
        checkpointer = oo.Checkpointer(directory, objects, background=background)
        return shared(
            *(oo.Loss(), oo.F1(3), oo.Speed(), oo.NaNGuard(), oo.Logger(directory, 2)),
            checkpointer.every(global_step=3, epoch=1),
            *[validation] * validate,
            task=self.model,
        )


def _training(rank, directory, kills=(), **options):
    for attempt, kill_at in enumerate([*kills, None]):
        job = ParallelJob(seed=10 * attempt + rank, kill_at=kill_at)
        obs = job.observers(directory, **options)
        with contextlib.suppress(Killed):
            job.train(obs)
    dist.barrier()
    x, y = next(iter(DataLoader(Noisy(7, 0), 7)))
    direct = F.cross_entropy(job.plain.eval()(x), y).item()
    assert job.loader.sampler.epoch == 3
    return job.weights(), untimed_log(directory), obs.clock.samples, direct


def _resumes(rank, root):
    whole = _training(rank, root / "whole")
    assert _training(rank, root / "killed", [5, 6, 11, 14]) == whole
    assert _training(rank, root / "background", [5, 11], background=True) == whole
    assert _training(rank, root / "unvalidated", validate=False)[0] == whole[0]
    return whole


@SIZES
def test_ddp_resumes_exactly_and_validates_the_saved_model(tmp_path, size):
    _, rows, samples, direct = on_ranks(size, _resumes, tmp_path)[0]
    assert (rows[-1]["validation_loss"], samples) == (pytest.approx(direct), 60 * size)


def _counting(rank, directory, kill_at, warning):
    checkpointer = oo.Checkpointer(directory, {}).every(global_step=2)
    obs = shared(oo.Scalar("x", "sum"), oo.Scalar("x", "sum", "global", name="all"), checkpointer)
    expected = pytest.warns(match=warning) if warning and not rank else contextlib.nullcontext()
    with expected, contextlib.suppress(Killed):
        for _ in obs.epochs(2):
            for _ in obs.batches(range(12 // dist.get_world_size())):
                if obs.clock.batches == kill_at:
                    raise Killed
                obs.record(x=1)
    return obs.value(), obs.clock.samples


@pytest.mark.parametrize("size", [1, 3])
def test_a_resume_on_another_number_of_ranks_keeps_the_sums(tmp_path, size):
    on_ranks(2, _counting, tmp_path, 8, None)
    results = on_ranks(size, _counting, tmp_path, None, f"saved by 2 ranks and goes on with {size}")
    # Two ranks had taken 4 of the second epoch's 12 batches. Three can skip only 3 of them.
    rest = {1: 8, 3: 9}[size]
    assert results == [({"x": 4 + rest, "all": 16 + rest}, 16 + rest)] * size


def _first_ranks_state(rank):
    obs = feed(shared(oo.Scalar("x", "sum")), {"x": 10**rank})
    obs.sync()
    state = [obs.state_dict()]
    dist.broadcast_object_list(state)
    obs = shared(oo.Scalar("x", "sum"))
    obs.load_state_dict(state[0])
    feed(obs, {"x": 10**rank}).sync()
    return obs.value(), obs.clock.samples


def test_the_state_of_rank_0_alone_serves_all_after_a_sync():
    assert on_ranks(3, _first_ranks_state) == [({"x": 222}, 6)] * 3


def _distributed_checkpoint(rank, directory):
    def build():
        return shared(oo.Loss(), oo.AUROC(), oo.Validation([0], step=lambda batch: {"loss": 3}))

    batches = [batch | {"loss": rank} for batch in built_ins.batches(4 + rank)]
    first, second = build(), build()
    feed(first, batches[0]).end_epoch(1)
    feed(first, *batches[1:3]).publish(score=1)
    dcp.save({"obs": first}, checkpoint_id=directory)
    dcp.load({"obs": second}, checkpoint_id=directory)
    assert second.value() == first.value()
    for obs in (first, second):
        feed(obs, *batches[3:]).end_epoch(2)
    return first.value(), second.value()


def test_the_list_is_a_stateful_object_of_torch_distributed_checkpoint(tmp_path):
    for first, second in on_ranks(2, _distributed_checkpoint, tmp_path):
        assert first == second
        assert first["loss"] > 0.5


def _split(rank, directory, how):
    timer, due = Timer(), []
    timed = oo.Callback(on_end_batch=lambda task, step, *_: due.append(step)).every(seconds=10)
    observers = timed, oo.Checkpointer(directory, {}), oo.EarlyStopping("x", "min", 1, strict=False)
    obs, status = shared(*observers, oo.TimeLimit(650), sync_every=5, timer=timer), None
    try:
        for step in obs.steps(100):
            timer.advance(50 if rank and how == "time" else 1 + rank)
            if rank == 1 and step == 12 and how == "request":
                obs.request_stop("rank 1 is tired")
            if rank == 1 and step == 12 and how == "signal":
                signal.raise_signal(signal.SIGTERM)
            if rank == 1 and step in (3, 12) and how == "publish":
                obs.publish(x=step)
    except SystemExit as exit:
        status = exit.code
    return obs.clock.global_step, due, status, obs["Checkpointer"].latest_path.name


@pytest.mark.parametrize("how", ["request", "signal", "time", "publish"])
def test_what_one_rank_starts_takes_effect_on_one_step(tmp_path, how):
    expected = 15, [10], 143 if how == "signal" else None, "000001-epoch0-batch15-step15.pt"
    assert on_ranks(2, _split, tmp_path, how) == [expected] * 2


def _budget(rank):
    timer, due = Timer(), []

    def slow(task, step, input, context):
        due.append(step)
        timer.advance(5 + rank)

    obs = shared(oo.Callback(on_end_batch=slow).every(budget=0.05), sync_every=5, timer=timer)
    for _ in obs.steps(500):
        timer.advance(1 + rank)
    return due


def test_a_budget_is_due_on_the_same_steps():
    assert on_ranks(2, _budget) == [[5, 190, 285, 380, 475]] * 2


def _rates(rank, directory):
    timer, file, rates = Timer(), io.StringIO(), []
    obs = shared(oo.Speed(), oo.Progress(file=file), oo.Logger(directory, 3), timer=timer)
    for _ in obs.steps(7):
        timer.advance(2)
        obs.record(tokens=500)
        rates.append(obs.value().get("tokens_per_second"))
    obs.report(print_fun=file.write)
    return rates[1:], obs.clock.tokens, bool(file.getvalue())


def test_rates_are_the_jobs_and_only_rank_0_prints_and_writes(tmp_path):
    assert on_ranks(2, _rates, tmp_path) == [([500] * 6, 7000, rank == 0) for rank in (0, 1)]
    assert [row["tokens_per_second"] for row in oo.read_log(tmp_path)] == [500, 500]


def _errors(rank, directory):
    with pytest.raises(RuntimeError, match=r"ObserverLists differ(.|\n)*Rank 1 has.*Accuracy"):
        shared(oo.Loss(), *[oo.Accuracy()] * rank).start_train()
    with pytest.raises(RuntimeError, match="ObserverLists differ"):
        shared(oo.Logger(directory, interval=1 + rank)).start_train()
    obs = shared(oo.Loss())
    obs.start_train()
    with pytest.raises(RuntimeError, match="out of step"):
        obs.sync() if rank else obs.end_epoch(1)
    with pytest.raises(OSError, match="file"):
        shared(oo.Logger(directory / "file/run")).start_train()
    with pytest.raises(FloatingPointError):
        feed(shared(oo.NaNGuard()), {"loss": float("nan") if rank else 1.0}).end_epoch(1)
    with pytest.warns(oo.ObserverWarning, match="stays local") as caught:
        local = feed(oo.ObserverList(oo.Loss()), {"loss": rank})
        local.end_epoch(1)
    assert (len(caught), local.value()) == (1, {"loss": rank})
    checkpointer = oo.Checkpointer(directory / str(rank), {"model": fully_shard(nn.Linear(2, 2))})
    with pytest.raises(ValueError, match="Pass distributed=True"):
        oo.ObserverList(checkpointer, distributed=False).start_train()


def test_mistakes_raise_on_all_ranks_and_none_hangs(tmp_path):
    (tmp_path / "file").touch()
    on_ranks(2, _errors, tmp_path)


def _subgroup(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        return None
    obs = feed(oo.ObserverList(oo.Loss(), distributed=group), {"loss": rank})
    obs.end_train()
    return obs.value()


def test_a_process_group_of_some_ranks():
    assert on_ranks(3, _subgroup) == [None, {"loss": 1.5}, {"loss": 1.5}]


def _idle_in_a_later_epoch(rank):
    runs = []
    obs = shared(oo.Validation([0], step=lambda batch: runs.append(1) or {"loss": 1}))
    for epoch in obs.epochs(3):
        for _ in obs.batches(range(0 if rank == epoch - 2 else 2)):
            pass
    return len(runs)


def test_a_rank_with_no_batch_in_an_epoch_still_validates():
    assert on_ranks(2, _idle_in_a_later_epoch) == [3, 3]


class _Graphs:
    def __init__(self, rank):
        self.x, self.itself = torch.full([4], float(rank)), self

    def __repr__(self):
        return "Graphs(x=[4])"


def _shards_that_look_alike(rank):
    loaders = [_Graphs(rank)], [([f"text {rank}"], torch.zeros(1))]
    validations = [oo.Validation(loader, step=lambda batch: {"loss": rank}) for loader in loaders]
    return [shared(validation) and validation.run() for validation in validations]


def test_shards_are_told_apart_by_all_that_their_batches_hold():
    assert on_ranks(2, _shards_that_look_alike) == [[{"validation_loss": 0.5}] * 2] * 2


def _own_buffers(rank, directory, epochs):
    norm, x = nn.BatchNorm1d(1, momentum=0.5), torch.tensor([[1.0], [3.0]]) + rank
    validation = oo.Validation(
        [rank], step=lambda batch: {"loss": norm.running_mean[0]}, model=norm
    )
    obs = shared(validation, oo.Checkpointer(directory, {"norm": norm}))
    for _ in obs.epochs(epochs):
        norm(x)
    return norm.running_mean.item(), obs.value()["validation_loss"]


def test_ranks_resume_with_their_own_buffers_and_validate_with_the_firsts(tmp_path):
    on_ranks(2, _own_buffers, tmp_path, 1)
    assert on_ranks(2, _own_buffers, tmp_path, 2) == [(1.5, 1.5), (2.25, 1.5)]


def _what_cannot_be_exact(rank, directory):
    obs = shared(oo.Checkpointer(directory, {}, monitor="score", mode="max"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in obs.steps(10):
            if step == 5:
                obs.publish(score=1)
        state = [feed(shared(oo.Loss()), {"loss": rank}).state_dict()]
        dist.broadcast_object_list(state)
        shared(oo.Loss()).load_state_dict(state[0])
    validation = oo.Validation(
        [0], oo.F1(3, ["macro", "micro"][rank]), step=lambda _: pair([0], [0])
    )
    with pytest.raises(RuntimeError, match="average='micro'"):
        shared(validation) and validation.run()
    return " ".join(str(warning.message) for warning in caught)


def test_a_late_best_an_unmerged_state_and_unlike_validations_are_told(tmp_path):
    first, second = on_ranks(2, _what_cannot_be_exact, tmp_path)
    assert "multiples of sync_every" in first
    assert "Call obs.sync() before you save it" in second


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_one_process_keeps_validation_results(tmp_path):
    saved, loaded = (oo.ObserverList(oo.Validation([0], step=lambda _: {"loss": 3})) for _ in "ab")
    saved.end_epoch(1)
    dcp.save({"obs": saved}, checkpoint_id=tmp_path)
    dcp.load({"obs": loaded}, checkpoint_id=tmp_path)
    assert loaded.value() == {"validation_loss": 3}
