"""A validation pass beside a hand-written one, and the memory that metrics add to large logits.

python benchmarks/validation.py [--rounds N] [passes] [checksums] [memory]
"""

import argparse
import multiprocessing
import resource
import sys

import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate
from timing import check_agreement, prepare, race, show
from torch import nn

import olympus_obs as oo
from olympus_obs.validation.sharding import Shard

LOGITS = (8, 512, 50257)


def by_hand(model, loader, results):
    @torch.no_grad()
    def run():
        model.eval()
        total = right = count = 0
        for batch in loader:
            loss, logits, targets = results(batch)
            counted = (targets != -100).sum().item()
            total, count = total + loss.item() * counted, count + counted
            right += (logits.argmax(-1) == targets).sum().item()
        model.train()
        return total / count, right / count

    return run


def observed(loader, **options):
    obs = oo.ObserverList(oo.Validation(loader, **options))
    return lambda: tuple(obs[0].run().values())


def classifier():
    def results(batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]), logits, batch[1]

    def step(batch):
        return dict(zip(("loss", "predictions", "targets"), results(batch), strict=True))

    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 10))
    loader = [(torch.randn(256, 784), torch.randint(10, (256,))) for _ in range(40)]
    summed = nn.CrossEntropyLoss(reduction="sum")
    return {
        "by hand": by_hand(model, loader, results),
        "Validation": observed(loader, model=model, loss_fn=F.cross_entropy),
        "Validation, summed loss": observed(loader, model=model, loss_fn=summed),
        "Validation, step": observed(loader, step=step),
    }


def language_model():
    def results(batch):
        output = model(**batch)
        return output.loss, output.logits[:, :-1], batch["labels"][:, 1:]

    def step(batch):
        output = model(**batch)
        return {"loss": output.loss, **oo.next_token(output.logits, batch["labels"])}

    config = transformers.GPT2Config(vocab_size=2000, n_embd=128, n_layer=2, n_head=4)
    model = transformers.GPT2LMHeadModel(config)
    loader = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (16, 4, 64))]
    return {
        "by hand": by_hand(model, loader, results),
        "Validation": observed(loader, model=model),
        "Validation, step": observed(loader, step=step),
    }


def compare(title, works, rounds):
    seconds, results = race({name: lambda w=work: w for name, work in works.items()}, rounds)
    show(title, seconds, unit=("ms", 1e3))
    return results


def passes(rounds):
    check_agreement(compare("A pass of a classifier", classifier(), rounds))
    check_agreement(compare("A pass of a language model", language_model(), rounds))


def checksums(rounds):
    """Without a DistributedSampler, ranks tell their shards apart by these."""
    batch = torch.randn(256, 3, 224, 224), torch.randint(10, (256,))
    stem = nn.Conv2d(3, 64, 7, 2, 3).requires_grad_(False)
    works = {
        "the first layer of a ResNet": lambda: [stem(part).shape for part in batch[0].split(16)],
        "checksums": lambda: Shard([]).see(batch),
    }
    compare("A batch of 256x3x224x224", works, min(rounds, 3))


METRICS = {
    "Accuracy": oo.Accuracy,
    "Accuracy(5)": lambda: oo.Accuracy(5),
    "Perplexity, from the logits": oo.Perplexity,
}


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def added_share(name, dtype):
    """By how much of the logits' size the peak grows. A peak never falls, so each has a process."""
    logits, labels = torch.ones(LOGITS, dtype=dtype), torch.randint(LOGITS[2], LOGITS[:2])
    obs, before = oo.ObserverList(METRICS[name]()), peak_bytes()
    obs.end_batch(1, None, oo.next_token(logits, labels))
    assert obs.value()
    return (peak_bytes() - before) / logits.nbytes


def memory(rounds):
    dtypes, rows = (torch.float32, torch.bfloat16), []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in METRICS:
            rows.append([name, *(pool.apply(added_share, (name, dtype)) for dtype in dtypes)])
    title = f"Peak added to logits of {'x'.join(map(str, LOGITS))}, as a share"
    print(tabulate(rows, (title, "float32", "bfloat16"), floatfmt=".3f"), end="\n\n")


def main():
    parts = {part.__name__: part for part in (memory, passes, checksums)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part named {unknown.pop()}")
    prepare()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    for name, part in parts.items():
        if name in (args.parts or parts):
            part(args.rounds)


if __name__ == "__main__":
    main()
