"""Metrics, validation, logs and checkpoints for your own PyTorch training loop.

Names are imported at their first use, so that the command line starts without torch.
"""

from functools import partial as _partial
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .registry import TYPES as _TYPES

if _TYPE_CHECKING:
    import olympus_obs.integrations as integrations

    from .cli.figure import plot_runs
    from .config import load_config
    from .control.checkpointer import Checkpointer
    from .control.nan_guard import NaNGuard
    from .control.stopping import EarlyStopping, TimeLimit
    from .control.trial_table import TrialTable
    from .control.tuners import OptunaPruning, TrialReporter
    from .health.observer import Health
    from .hooks.observer import Metric, Observer
    from .metrics.accuracy import Accuracy
    from .metrics.average import Average
    from .metrics.confusion import F1, ConfusionMatrix, MeanIoU, Precision, Recall
    from .metrics.gradients import Gradients
    from .metrics.learning_rate import LearningRate
    from .metrics.loss import Loss, Perplexity
    from .metrics.memory import Memory
    from .metrics.next_token import next_token
    from .metrics.ranking import AUROC, AveragePrecision
    from .metrics.regression import MAE, MSE, R2
    from .metrics.scalar import Scalar
    from .metrics.scalars import Scalars
    from .metrics.speed import Speed
    from .metrics.wrap import Wrap
    from .observers.callback import Callback
    from .observers.observer_list import MetricList, ObserverList
    from .problems import ObserverWarning
    from .registry import register
    from .reporting.csv_writer import CSVWriter
    from .reporting.logger import Logger
    from .reporting.media import Histogram, Image, Text
    from .reporting.mlflow_writer import MLflowWriter
    from .reporting.progress import Progress
    from .reporting.tensorboard_writer import TensorBoardWriter
    from .reporting.wandb_writer import WandbWriter
    from .reporting.writers import Writer
    from .runs.reading import read_runs
    from .runs.rows import read_log
    from .taps.observe import observe
    from .task import Task
    from .validation.evaluate import Evaluate
    from .validation.validation import Validation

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
    "control.checkpointer": ("Checkpointer",),
    "control.nan_guard": ("NaNGuard",),
    "control.stopping": ("EarlyStopping", "TimeLimit"),
    "control.trial_table": ("TrialTable",),
    "control.tuners": ("OptunaPruning", "TrialReporter"),
    "metrics.accuracy": ("Accuracy",),
    "metrics.average": ("Average",),
    "metrics.confusion": ("F1", "ConfusionMatrix", "MeanIoU", "Precision", "Recall"),
    "validation.evaluate": ("Evaluate",),
    "metrics.gradients": ("Gradients",),
    "health.observer": ("Health",),
    "metrics.learning_rate": ("LearningRate",),
    "metrics.loss": ("Loss", "Perplexity"),
    "metrics.memory": ("Memory",),
    "metrics.ranking": ("AUROC", "AveragePrecision"),
    "metrics.regression": ("MAE", "MSE", "R2"),
    "metrics.scalar": ("Scalar",),
    "metrics.scalars": ("Scalars",),
    "metrics.speed": ("Speed",),
    "validation.validation": ("Validation",),
    "metrics.wrap": ("Wrap",),
    "observers.callback": ("Callback",),
    "reporting.csv_writer": ("CSVWriter",),
    "reporting.logger": ("Logger",),
    "reporting.mlflow_writer": ("MLflowWriter",),
    "reporting.progress": ("Progress",),
    "reporting.tensorboard_writer": ("TensorBoardWriter",),
    "reporting.wandb_writer": ("WandbWriter",),
}
_OTHERS = {
    "cli.figure": ("plot_runs",),
    "config": ("load_config",),
    "hooks.observer": ("Metric", "Observer"),
    "observers.observer_list": ("MetricList", "ObserverList"),
    "problems": ("ObserverWarning",),
    "registry": ("register",),
    "reporting.writers": ("Writer",),
    "runs.rows": ("read_log",),
    "task": ("Task",),
    "metrics.next_token": ("next_token",),
    "reporting.media": ("Histogram", "Image", "Text"),
    "runs.reading": ("read_runs",),
    "taps.observe": ("observe",),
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
