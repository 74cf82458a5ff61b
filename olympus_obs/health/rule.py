"""The base class of what `Health` looks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

from torch.optim import Optimizer

from ..probes import events
from .facts import Facts
from .records import BackwardPass, ForwardPass, Inference, LoadedBatch, SeenLoss


class Reporter(Protocol):
    def report(self, rule: Rule, message: str, step: int | None) -> None: ...
    def stop(self, rule: Rule) -> None: ...
    def guarded(self, rule: Rule, function: Callable[..., object], *args: Any) -> None: ...


class Rule:
    """One kind of mistake. Give it a `code`, override the hooks that you need, and call `report`.

    The hooks of a training step run only during close looks: at the first 48 updates, after each
    change such as a new epoch, and at 2 updates in 100 otherwise. `self.facts` has the counts of
    `step` and `epochs`, the user's `line()`, and the trained models and their schedulers. A rule
    changes nothing and keeps no tensor of the loop's. One that raises is switched off.

    Example:
        class RateTooHigh(oo.extend.Rule):
            code = "rate-too-high"

            def step_ended(self, optimizer):
                if (rate := optimizer.param_groups[0]["lr"]) > 1:
                    self.report(f"The rate is {rate}{self.facts.line()}. Lower it.")

        health = oo.Health(rules=[RateTooHigh()])
    """

    #: What its findings start with, and what `Health(ignore=...)` takes.
    code: ClassVar[str]
    facts: Facts
    _reporter: Reporter

    def join(self, facts: Facts, reporter: Reporter) -> None:
        self.facts, self._reporter = facts, reporter

    def report(self, message: str, step: int | None = None) -> None:
        """Makes the finding, by default at the present step. It comes once in a run."""
        self._reporter.report(self, message, step)

    def stop(self) -> None:
        """No hook of this rule runs again in this run."""
        self._reporter.stop(self)

    def read(self, values: Sequence[Any], judge: Callable[..., object]) -> None:
        """Calls `judge(*values)` with each tensor as a number or a list: at once on the CPU, and
        else when the device is next read, so that the loop does not wait for it.
        """
        self.facts.read(values, partial(self._reporter.guarded, self, judge))

    def if_trained(self, loss: SeenLoss, action: Callable[[BackwardPass], object]) -> None:
        """Calls `action` if the next backward pass is from this loss."""
        if loss.result.requires_grad:
            guarded = partial(self._reporter.guarded, self, action)
            self.facts.awaited.append((loss.call.number, guarded))

    # These come whenever the thing happens.

    def start(self) -> None:
        """A run begins. Set up the rule's state here."""

    def look_started(self) -> None:
        """A close look begins, after steps that were not seen."""

    def optimizer_found(self, optimizer: Optimizer) -> None:
        """It is about to make its first step."""

    def state_taken(self, event: events.StateTaken) -> None: ...

    def state_loaded(self, event: events.StateLoaded) -> None: ...

    def plateau_stepped(self, event: events.PlateauStepped) -> None: ...

    def workers_drew(self, event: events.WorkersDrew) -> None: ...

    def epoch_ended(self) -> None: ...

    def run_ended(self) -> None:
        """The last chance to judge. The model may be gone by now."""

    # These come during close looks.

    def batch_fetched(self, batch: LoadedBatch) -> None:
        """This and `forward_ended` come only at the start, and after a change."""

    def forward_ended(self, forward: ForwardPass) -> None:
        """None comes before the first backward pass. Once anything is compiled, it comes only for
        a module that `torch.compile` has returned.
        """

    def loss_called(self, loss: SeenLoss) -> None: ...

    def inferred(self, inferences: list[Inference]) -> None:
        """The model has run without training. These are all since the last backward pass."""

    def backward_started(self, backward: BackwardPass) -> None: ...

    def backward_ended(self, event: events.BackwardEnded) -> None: ...

    def gradients_clipped(self, event: events.GradientsClipped) -> None: ...

    def step_ended(self, optimizer: Optimizer) -> None:
        """It does not come for a step that a `GradScaler` held back."""

    # These come on all ranks together, every 20 updates and at the end.

    def share_with_ranks(self, step: int, at_end: bool) -> Any:
        """Plain values for the other ranks."""

    def compare_ranks(self, shares: list[Any], at_end: bool) -> None:
        """What `share_with_ranks` gave on each rank, or None where the rule has stopped."""


HOOKS = [
    name
    for name, each in vars(Rule).items()
    if callable(each) and name not in ("join", "report", "stop", "read", "if_trained")
]
