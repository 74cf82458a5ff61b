"""Observers that measure."""
