"""Mergeable accumulators. They know nothing of events."""
