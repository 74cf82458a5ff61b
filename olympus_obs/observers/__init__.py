"""The front of the bus: the list, its wrappers and its state dict. It knows no built-in."""

from .callback import Callback
from .observer import Metric, Observer
from .observer_list import MetricList, ObserverList

__all__ = ["Callback", "Metric", "MetricList", "Observer", "ObserverList"]
