"""Observers that decide."""
