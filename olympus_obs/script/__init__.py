"""The interpreter, which reads the probes' events as steps, epochs and evaluations.

Nothing in this package imports torch, so it is tested on recorded events.
"""
