"""Metrics, validation, logs and checkpoints for your own PyTorch training loop."""

__version__ = "0.1.0"
