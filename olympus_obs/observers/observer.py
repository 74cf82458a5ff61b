"""`Observer` and `Metric`, under the path by which programs import them."""

from ..hooks.observer import Metric, Observer

__all__ = ["Metric", "Observer"]
