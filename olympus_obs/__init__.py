"""Metrics, validation, logs and checkpoints for your own PyTorch training loop.

Names are imported at their first use, so that the command line starts without torch.
"""

from functools import partial as _partial
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .registry import TYPES as _TYPES

if _TYPE_CHECKING:
    import olympus_obs.integrations as integrations

    from .checkpoint.checkpointer import Checkpointer
    from .config import load_config
    from .decisions.nan_guard import NaNGuard
    from .decisions.stopping import EarlyStopping, TimeLimit
    from .decisions.trial_table import TrialTable
    from .decisions.tuners import OptunaPruning, TrialReporter
    from .health.observer import Health
    from .metrics.accuracy import Accuracy
    from .metrics.confusion import F1, ConfusionMatrix, MeanIoU, Precision, Recall
    from .metrics.gradients import Gradients
    from .metrics.hardest import HardestSamples
    from .metrics.learning_rate import LearningRate
    from .metrics.loss import Loss, Perplexity
    from .metrics.memory import Memory
    from .metrics.next_token import next_token
    from .metrics.ranking import AUROC, AveragePrecision
    from .metrics.regression import MAE, MSE, R2
    from .metrics.scalars import Average, Scalar, Scalars
    from .metrics.speed import Speed
    from .metrics.wrap import Wrap
    from .observers.media import Histogram, Image, Text
    from .observers.observer import Callback, Metric, Observer
    from .observers.observer_list import MetricList, ObserverList
    from .problems import ObserverWarning
    from .registry import register
    from .runner.observe import observe
    from .runs.rows import read_log
    from .task import Task
    from .validation.evaluate import Evaluate
    from .validation.validation import Validation
    from .views.notebook import plot_runs, read_runs
    from .writers.csv_writer import CSVWriter
    from .writers.logger import Logger
    from .writers.mlflow_writer import MLflowWriter
    from .writers.progress import Progress
    from .writers.tensorboard_writer import TensorBoardWriter
    from .writers.wandb_writer import WandbWriter
    from .writers.writers import Writer

__version__ = "0.1.0"
__all__ = [
    "AUROC",
    "F1",
    "MAE",
    "MSE",
    "R2",
    "Accuracy",
    "Average",
    "AveragePrecision",
    "CSVWriter",
    "Callback",
    "Checkpointer",
    "ConfusionMatrix",
    "EarlyStopping",
    "Evaluate",
    "Gradients",
    "HardestSamples",
    "Health",
    "Histogram",
    "Image",
    "LearningRate",
    "Logger",
    "Loss",
    "MLflowWriter",
    "MeanIoU",
    "Memory",
    "Metric",
    "MetricList",
    "NaNGuard",
    "Observer",
    "ObserverList",
    "ObserverWarning",
    "OptunaPruning",
    "Perplexity",
    "Precision",
    "Progress",
    "Recall",
    "Scalar",
    "Scalars",
    "Speed",
    "Task",
    "TensorBoardWriter",
    "Text",
    "TimeLimit",
    "TrialReporter",
    "TrialTable",
    "Validation",
    "WandbWriter",
    "Wrap",
    "Writer",
    "integrations",
    "load_config",
    "next_token",
    "observe",
    "plot_runs",
    "read_log",
    "read_runs",
    "register",
]

# By module: what a configuration may name, and the rest.
_BUILT_INS = {
    "checkpoint.checkpointer": ("Checkpointer",),
    "decisions.nan_guard": ("NaNGuard",),
    "decisions.stopping": ("EarlyStopping", "TimeLimit"),
    "decisions.trial_table": ("TrialTable",),
    "decisions.tuners": ("OptunaPruning", "TrialReporter"),
    "metrics.accuracy": ("Accuracy",),
    "metrics.confusion": ("F1", "ConfusionMatrix", "MeanIoU", "Precision", "Recall"),
    "validation.evaluate": ("Evaluate",),
    "metrics.gradients": ("Gradients",),
    "health.observer": ("Health",),
    "metrics.learning_rate": ("LearningRate",),
    "metrics.hardest": ("HardestSamples",),
    "metrics.loss": ("Loss", "Perplexity"),
    "metrics.memory": ("Memory",),
    "metrics.ranking": ("AUROC", "AveragePrecision"),
    "metrics.regression": ("MAE", "MSE", "R2"),
    "metrics.scalars": ("Average", "Scalar", "Scalars"),
    "metrics.speed": ("Speed",),
    "validation.validation": ("Validation",),
    "metrics.wrap": ("Wrap",),
    "observers": ("Callback",),
    "writers.csv_writer": ("CSVWriter",),
    "writers.logger": ("Logger",),
    "writers.mlflow_writer": ("MLflowWriter",),
    "writers.progress": ("Progress",),
    "writers.tensorboard_writer": ("TensorBoardWriter",),
    "writers.wandb_writer": ("WandbWriter",),
}
_OTHERS = {
    "config": ("load_config",),
    "observers.observer": ("Metric", "Observer"),
    "observers.observer_list": ("MetricList", "ObserverList"),
    "problems": ("ObserverWarning",),
    "registry": ("register",),
    "writers.writers": ("Writer",),
    "runs.rows": ("read_log",),
    "task": ("Task",),
    "metrics.next_token": ("next_token",),
    "observers.media": ("Histogram", "Image", "Text"),
    "views.notebook": ("plot_runs", "read_runs"),
    "runner.observe": ("observe",),
}
_HOMES = {name: module for module, names in (_BUILT_INS | _OTHERS).items() for name in names}


def _load(name: str) -> object:
    if name in ("extend", "integrations", "observers"):
        return _import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = getattr(_import_module(f".{_HOMES[name]}", __name__), name)
    return found


def __dir__() -> list[str]:
    return __all__


if not _TYPE_CHECKING:  # A type checker would accept any name.
    __getattr__ = _load

_TYPES.update({name: _partial(_load, name) for names in _BUILT_INS.values() for name in names})
