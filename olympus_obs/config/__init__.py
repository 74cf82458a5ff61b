"""Reading a configuration."""

from .loading import load_config

__all__ = ["load_config"]
