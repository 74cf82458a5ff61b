"""Finding weights that are no longer finite, before they displace a good checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..observers.host import Host
from ..problems import warn
from ..runs.checkpoints import NOT_FINITE
from .tensors import is_dense, local_part
from .weights import parameters_of, plain_name, weights_of

# Other buffers may hold infinities by design, as masks and caches do.
_STATISTIC = re.compile(r"(?:^|[._])(?:running[^.]*|mean|var|std)$")
_SUMMABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64}


def _not_finite_in(module: nn.Module, state: Mapping[str, Any]) -> list[str]:
    """The keys of parameters and running statistics whose part on this rank is not finite."""
    buffers = (plain_name(name) for name, _ in module.named_buffers() if _STATISTIC.search(name))
    keys = [key for key in (*parameters_of(module), *buffers) if is_dense(state.get(key))]
    parts = {key: local_part(state[key]) for key in keys if state[key].dtype in _SUMMABLE}
    # A sum is the quickest pass, but it can overflow, so a suspect gets a closer look.
    sums = {key: part.sum() for key, part in parts.items()}
    suspects = [key for key, total in sums.items() if not total.isfinite()]
    return [key for key in suspects if not parts[key].isfinite().all()]


class FiniteWeights:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._never_finite: dict[str, list[str]] = {}
        self._warned = False

    def note_start(self) -> None:
        modules = self._modules.items()
        self._never_finite = {name: _not_finite_in(m, weights_of(m)) for name, m in modules}
        self._warned = False

    def check(self, states: Mapping[str, Any], observers: Host) -> bool:
        """Whether all ranks' weights are finite. If not, it says so once, or a NaNGuard raises."""
        own = (
            f"{key} of {name!r}"
            for name, module in self._modules.items()
            for key in _not_finite_in(module, states[name])
            if key not in self._never_finite[name]
        )
        everyone = observers.ranks.gather("looking at the weights", next(own, None))
        if (found := next(filter(None, everyone), None)) is None:
            return True
        problem = f"{found} is not finite at step {observers.clock.global_step}"
        observers.broadcast_event("weights_not_finite", observers.task, problem)
        if not self._warned and observers.ranks.rank == 0:
            self._warned = True
            warn(
                f"{problem}. Such weights are saved as *{NOT_FINITE}.pt, and the last finite "
                "checkpoint stays for a resume. Add NaNGuard() to stop such a run."
            )
        return False
