"""Seeing a loop through what it asks of torch, with no edit to the loop.

`patches` puts the taps in place. They report to a `Loop`, which works out updates, epochs and
evaluations and tells its listeners: a `Driver` that feeds a list, or the checks of `Health`.
"""
