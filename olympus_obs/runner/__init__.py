"""Observing a script that was not written for it: `observe` and `olympus-obs run`."""
