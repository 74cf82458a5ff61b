"""The bus: `Observer`, `ObserverList`, the wrappers, dispatch and the state of a run."""

from .observer import Callback, Metric, Observer
from .observer_list import MetricList, ObserverList

__all__ = ["Callback", "Metric", "MetricList", "Observer", "ObserverList"]
