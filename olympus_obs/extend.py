"""The names for people who write observers, metrics and decisions of their own."""

from .control.monitor import Monitor
from .hooks.batch import BadBatch, Batch
from .hooks.observer import schedule_of
from .hooks.view import Measurement, RunView
from .metrics.mergeable import MergeableMetric, series_of
from .stats.accumulator import Accumulator
from .stats.by_name import ByName
from .stats.moments import Moments
from .stats.samples import Samples
from .stats.scalars import Last, Max, Mean, Median, Min, Sum, Total

__all__ = [
    "Accumulator",
    "BadBatch",
    "Batch",
    "ByName",
    "Last",
    "Max",
    "Mean",
    "Measurement",
    "Median",
    "MergeableMetric",
    "Min",
    "Moments",
    "Monitor",
    "RunView",
    "Samples",
    "Sum",
    "Total",
    "schedule_of",
    "series_of",
]
