"""The digits on several processes:

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 docs/examples/ddp.py

Kill a rank, and torchrun starts all again from the last checkpoint.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import classifier, digits
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import olympus_obs as oo


def join_process_group():
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and would hand out the addresses of dead ranks.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/ddp")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    join_process_group()
    torch.manual_seed(dist.get_rank())
    loader, validation = (DataLoader(d, 32, sampler=DistributedSampler(d)) for d in digits())
    model = DistributedDataParallel(classifier())
    optimizer = torch.optim.Adam(model.parameters(), 0.002)

    obs = oo.ObserverList(
        oo.Loss(),
        oo.Accuracy(),
        oo.Speed(),
        oo.Progress(),
        oo.Validation(validation, oo.Accuracy(), oo.F1(10), loss_fn=F.cross_entropy),
        oo.EarlyStopping("validation_loss", patience=3),
        oo.Logger(args.folder),
        oo.Checkpointer(args.folder, {"model": model, "optimizer": optimizer}),
        task=model,
        distributed=True,
    )
    for _ in obs.epochs(args.epochs):
        for x, y in obs.batches(loader):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            obs.record(loss=loss, predictions=logits)
    obs.report()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
