"""Measuring the model apart from training: `Validation` and `Evaluate`."""
