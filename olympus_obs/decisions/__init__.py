"""Observers that decide: stopping, limits and trials."""
