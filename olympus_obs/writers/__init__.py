"""Observers that show and write."""
