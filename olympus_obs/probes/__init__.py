"""The only code that patches torch or hooks into it.

A `subscribing.Subscription` puts in place the probes that some `events` need, for as long as anyone
needs them. A probe calls the original, calls none of the user's code, and keeps no batch, logits
or graph alive.
"""
