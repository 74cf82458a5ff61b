"""The names for people who write observers, metrics and decisions of their own."""

from .accumulators.accumulator import Accumulator, ByName
from .accumulators.samples import Samples
from .accumulators.scalars import Last, Max, Mean, Median, Min, Moments, Sum, Total
from .decisions.monitor import Monitor
from .health.rule import Rule
from .metrics.mergeable import MergeableMetric, series_of
from .observers.batch import BadBatch, Batch
from .observers.observer import schedule_of
from .observers.view import Measurement, RunView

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
    "Rule",
    "RunView",
    "Samples",
    "Sum",
    "Total",
    "schedule_of",
    "series_of",
]
