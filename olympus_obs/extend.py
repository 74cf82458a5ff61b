"""The names for people who write observers, metrics and decisions of their own."""

from .control.monitor import Monitor
from .hooks.batch import BadBatch, Batch
from .hooks.observer import schedule_of
from .hooks.view import Measurement, RunView

__all__ = ["BadBatch", "Batch", "Measurement", "Monitor", "RunView", "schedule_of"]
