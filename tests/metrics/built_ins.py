"""Every built-in that sums batches up, and batches that fit them all."""

import torch
import torcheval.metrics
import torchmetrics

import olympus_obs as oo
from olympus_obs import extend


class Spread(extend.MergeableMetric):
    def empty(self):
        return extend.Accumulator(most=extend.Max(), moments=extend.Moments(), batches=0)

    def update(self, summary, batch):
        summary.most.add(batch["head"])
        summary.moments.add(batch["head"][:, 0])
        summary.batches += 1

    def compute(self, summary):
        if not (moments := summary.moments.read()):
            return None
        count, _, squares = moments
        return {
            "most": summary.most.result(),
            "variance": float(squares / count),
            "batches": summary.batches,
        }


CLASSIFYING = {
    "Loss": oo.Loss,
    "Perplexity": oo.Perplexity,
    **{f"Scalar {m}": lambda m=m: oo.Scalar("x", m, name=m) for m in ("sum", "max", "median")},
    "Accuracy": oo.Accuracy,
    "Accuracy top 2": lambda: oo.Accuracy(2),
    "Accuracy macro": lambda: oo.Accuracy(average="macro", name="balanced"),
    **{cls.__name__: lambda cls=cls: cls(3) for cls in (oo.Precision, oo.Recall, oo.F1)},
    **{cls.__name__: lambda cls=cls: cls(3) for cls in (oo.MeanIoU, oo.ConfusionMatrix)},
    "AUROC": oo.AUROC,
    "AveragePrecision": oo.AveragePrecision,
    "Average": lambda: oo.Average("confidence", lambda scores, targets: scores.amax(1)),
    "a user's own": lambda: Spread("spread"),
    "Scalar of lists": lambda: oo.Scalar("list"),
    "Scalars": lambda: oo.Scalars(name="all"),
    "Accuracy soft": lambda: oo.Accuracy(soft_targets=True, keys=("head", "shares"), name="soft"),
    "F1 multilabel": lambda: oo.F1(3, threshold=0, keys=("head", "tags"), name="tags_f1"),
    "AUROC multilabel": lambda: oo.AUROC(multilabel=True, keys=("head", "tags"), name="tags_auroc"),
    "AUROC softmax": lambda: oo.AUROC(softmax=True, keys=("head", "targets"), name="head_auroc"),
}
REGRESSING = {"MAE": oo.MAE, "MSE": oo.MSE, "R2": oo.R2}
WRAPPED = {
    "torchmetrics sums": lambda: oo.Wrap(torchmetrics.CohenKappa("multiclass", num_classes=3), "a"),
    "torchmetrics lists": lambda: oo.Wrap(torchmetrics.AUROC("multiclass", num_classes=3), "b"),
    "torcheval sums": lambda: oo.Wrap(torcheval.metrics.MulticlassAccuracy(), "c"),
    "torcheval lists": lambda: oo.Wrap(torcheval.metrics.MulticlassAUROC(num_classes=3), "d"),
}
ALL = CLASSIFYING | REGRESSING | WRAPPED


def batches(count, regressing=False):
    random, more = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    for index in range(count):
        size = 6 + index % 3
        scores = torch.randn(size, 3, generator=random).softmax(1)
        targets = torch.rand(size, 3, generator=random) if regressing else torch.arange(size) % 3
        head, shares = torch.randn(2, size, 3, generator=more)
        yield {
            **{"predictions": scores, "targets": targets, "loss": scores[0, 0], "x": scores[0, 1]},
            **{"head": head, "shares": shares.softmax(1), "tags": (shares > 0).long()},
            "list": head[: (index + 2) % 4, 0],
        }
