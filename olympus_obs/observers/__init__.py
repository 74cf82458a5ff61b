"""The bus: observers, their list, its clock and the loop's events. It knows no built-in."""

from .callback import Callback
from .observer import Metric, Observer
from .observer_list import MetricList, ObserverList

__all__ = ["Callback", "Metric", "MetricList", "Observer", "ObserverList"]
