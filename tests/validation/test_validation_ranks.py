"""Validation of parallel and sharded models on real gloo processes, and telling shards apart."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import olympus_obs as oo
from olympus_obs.validation.sharding import Shard
from tests.metrics.test_hardest import DATA, worst_classified
from tests.metrics.test_own import both
from tests.ranks import on_ranks


def _sharded(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    def step(batch):
        return {"predictions": model(batch[0])}

    torch.manual_seed(0)
    x, y = torch.randn(33, 4), torch.arange(33) % 3
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 3))
    plain = copy.deepcopy(model).eval()
    fully_shard(model[0])
    fully_shard(model)
    for count, options in [(33, {"model": model}), (1, {"model": model}), (33, {"step": step})]:
        data = TensorDataset(x[:count], y[:count])
        loader = DataLoader(data, 16, sampler=DistributedSampler(data))
        validation = oo.Validation(loader, loss_fn=F.cross_entropy, **options)
        obs = oo.ObserverList(validation, distributed=True)
        obs.end_epoch(1)
        logits = plain(x[:count])
        loss, right = F.cross_entropy(logits, y[:count]), logits.argmax(1) == y[:count]
        assert list(obs.value().values()) == pytest.approx(
            [loss.item(), right.sum().item() / count]
        )
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    F.cross_entropy(model.eval()(x), y).backward()
    F.cross_entropy(plain(x), y).backward()
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), plain[0].weight.grad)


def _causal(rank):
    from tests import tiny_models as tiny

    torch.manual_seed(0)
    model, rows = DistributedDataParallel(tiny.causal()), tiny.rows()[:9]
    loader = DataLoader(rows, 2, sampler=DistributedSampler(rows), collate_fn=tiny.collate)
    obs = oo.ObserverList(oo.Validation(loader), task=model, distributed=True)
    obs.end_epoch(1)
    own = model.module.eval()(**tiny.collate(rows)).loss.item()
    assert obs.value()["validation_loss"] == pytest.approx(own)


def _unnamed(rank):
    model = DistributedDataParallel(nn.BatchNorm1d(1))
    model.module.running_mean += rank
    step = lambda _: {"loss": model(torch.zeros(2, 1)).mean()}  # noqa: E731
    evaluate = oo.Evaluate(lambda: {"rank": rank}).every(global_step=1)
    obs = oo.ObserverList(oo.Validation(range(rank + 1), step=step), evaluate, distributed=True)
    obs.end_batch(1)
    assert obs.value() == {"rank": 0}
    obs.end_epoch(1)
    assert obs.value() == {"rank": 0, "validation_loss": 0}
    assert (model.module.running_mean.item(), model.require_forward_param_sync) == (rank, True)


def _hardest(rank):
    loader = DataLoader(DATA, 6, sampler=DistributedSampler(Subset(DATA, range(39))))
    validation = oo.Validation(loader, hardest := oo.HardestSamples(30), model=nn.Identity())
    oo.ObserverList(validation, distributed=True).end_epoch(1)
    assert hardest.samples == worst_classified(*DATA[:39], k=30)


def _own_metrics(rank):
    validation = oo.Validation([torch.full([4], 10.0 * rank)], *both(), step=lambda x: {"x": x})
    obs = oo.ObserverList(validation, distributed=True)
    obs.end_epoch(1)
    assert obs.value() == {"validation_own": 5.0, "validation_average": 5.0}


def _dispatched(rank):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
    assert PartialState(cpu=True).num_processes == 2
    for count in (8, 9, 11):
        plain = DataLoader(torch.arange(count) ** 2.0, 2)
        loader = prepare_data_loader(plain, put_on_device=True, dispatch_batches=True)
        validation = oo.Validation(loader, step=lambda x: {"loss": x.mean()})
        obs = oo.ObserverList(validation, distributed=True)
        obs.end_epoch(1)
        assert obs.value()["validation_loss"] == pytest.approx(plain.dataset.mean().item())


def _all(rank):
    for check in (_sharded, _causal, _unnamed, _hardest, _own_metrics, _dispatched):
        check(rank)
    return rank


def test_sharded_and_parallel_models_on_uneven_shards():
    assert on_ranks(2, _all, seconds=180) == [0, 1]


def identity(*batches):
    shard = Shard([])
    for batch in batches:
        shard.see(batch)
    return shard.identity


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [2, 7, 4099])
def test_a_shard_is_known_by_its_rows_in_any_order(dtype, width):
    x = torch.randint(1, 100, (6, width), generator=torch.Generator().manual_seed(0)).to(dtype)
    y, order = torch.arange(6), [4, 0, 5, 2, 1, 3]
    whole = identity((x, y))
    assert whole == identity((x[order[:1]], y[4:5]), (x[order[1:]], y[order[1:]]))
    assert whole == identity((x.T.contiguous().T, y))
    others = [(x, y.flip(0)), (x.flip(1), y), (-x, y), (x[:5], y[:5])]
    for place in (0, width // 2, -1):
        others.append((changed := x.clone(), y))
        changed[3, place] += 1
    assert whole not in [identity(batch) for batch in others]
