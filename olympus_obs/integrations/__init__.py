"""Hooks written for other libraries, and loops that belong to them."""

from .hooks import ClassyHook, HookBase
from .ignite import attach_ignite
from .lightning import lightning_callback
from .optimizer import attach_optimizer
from .transformers import transformers_callback

__all__ = [
    "ClassyHook",
    "HookBase",
    "attach_ignite",
    "attach_optimizer",
    "lightning_callback",
    "transformers_callback",
]
