"""An update, in the terms of a list's context."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from ..observers.batch import Observed
from .accumulation import are_terms
from .backward import Backward
from .losses import LossCall
from .updates import Update


def context_of(update: Update) -> Observed:
    context = Observed(update.losses)
    parts = [part for turn in update.turns for part in turn.parts]
    size = sum(part.size for part in parts)
    if parts and not size and not any(part.passes for part in parts):
        size = max(sum(p.terms[0].samples for p in t.parts if p.terms) for t in update.turns)
    context["batch_size"], context.weight = size, size or 1
    scored = [turn.parts for turn in update.turns if turn.parts[0].classification()]
    parts = scored[0] if len(scored) == 1 and not update.has_rivals else []
    calls = [call for part in parts if (call := part.classification())]
    if calls and len(calls) == len(parts) and not are_terms(parts):
        context["predictions"], context["targets"] = _joined(calls)
        if calls[0].has_tokens:
            context["tokens"] = _total([call.count for call in calls])
        if len(update.turns) == 1 and all(map(_is_mean_over_targets, parts)):
            context.weight = _total([call.weight for call in calls])
    if update.skipped:
        context["update"] = False
    return context


def _is_mean_over_targets(part: Backward) -> bool:
    return part.call is not None and (bool(part.factors) or not part.summed)


def _total(numbers: list[Any]) -> Any:
    return sum(numbers[1:], numbers[0])


def _joined(calls: list[LossCall]) -> tuple[Any, Any]:
    if len(calls) == 1:
        return calls[0].predictions, calls[0].targets
    predictions: list[Any] = [call.predictions for call in calls]
    targets: list[Any] = [call.targets for call in calls]
    if len({each.shape[1:] for each in predictions}) > 1 or len({t.ndim for t in targets}) > 1:
        predictions = [call.labels().flatten() for call in calls]
        targets = [each.flatten() for each in targets]
    return torch.cat(predictions), torch.cat(targets)


class Rates:
    """`lr`, or where rates differ, a name for each optimizer and each of its groups."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._by_group: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._by_optimizer = False
        self._latest: list[tuple[Optimizer, list[Any]]] = []

    def note(self, optimizer: Optimizer) -> None:
        """At the step, since a scheduler may have moved on by the time that the update is over."""
        rates = [group.get("lr") for group in optimizer.param_groups]
        rates = [rate.clone() if isinstance(rate, torch.Tensor) else rate for rate in rates]
        self._latest.append((optimizer, rates))

    def take(self, update: Update, several: bool) -> dict[str, Any]:
        count = 0 if update.skipped else len(update.optimizers)
        latest, self._latest = self._latest[:count], self._latest[count:]
        self._by_optimizer = self._by_optimizer or several or len(latest) > 1
        named: dict[str, Any] = {}
        for optimizer, rates in latest:
            name = "lr"
            if self._by_optimizer:
                name += f"_{self._numbers.setdefault(optimizer, len(self._numbers))}"
            if len(rates) > 1 and self._differ(optimizer, rates):
                for index, (group, rate) in enumerate(zip(optimizer.param_groups, rates)):  # noqa: B905
                    named[f"{name}_{group.get('name', index)}"] = rate
            elif rates:
                named[name] = rates[0]
        return {name: rate for name, rate in named.items() if isinstance(rate, _RATE)}

    def _differ(self, optimizer: Optimizer, rates: list[Any]) -> bool:
        # A warm-up starts all groups from 0, so their initial rates count too.
        initial = [group.get("initial_lr") for group in optimizer.param_groups]
        if len(set(rates)) > 1 or len(set(initial)) > 1:
            self._by_group.add(optimizer)
        return optimizer in self._by_group


_RATE = (int, float, torch.Tensor)
