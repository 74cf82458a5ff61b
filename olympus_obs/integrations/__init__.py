"""Hooks written for other libraries, and loops that belong to them."""

from .callbacks import lightning_callback, transformers_callback
from .hooks import ClassyHook, HookBase
from .ignite import attach_ignite
from .optimizer import attach_optimizer

__all__ = [
    "ClassyHook",
    "HookBase",
    "attach_ignite",
    "attach_optimizer",
    "lightning_callback",
    "transformers_callback",
]
