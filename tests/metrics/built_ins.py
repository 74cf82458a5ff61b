"""Every built-in that sums batches up, and batches that fit them all."""

import torch
import torcheval.metrics
import torchmetrics

import olympus_obs as oo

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
    random = torch.Generator().manual_seed(0)
    for index in range(count):
        size = 6 + index % 3
        scores = torch.randn(size, 3, generator=random).softmax(1)
        targets = torch.rand(size, 3, generator=random) if regressing else torch.arange(size) % 3
        yield {"predictions": scores, "targets": targets, "loss": scores[0, 0], "x": scores[0, 1]}
