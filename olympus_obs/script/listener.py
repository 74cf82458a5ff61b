"""What the interpreter tells, and to whom."""

from __future__ import annotations

from ..probes.events import BackwardStarted, Detail, OptimizerInfo
from .evaluations import Evaluation
from .passes import Pass
from .updates import Part, Update


class Listener:
    """What an `Interpreter` tells. A listener overrides what it needs."""

    #: How much of each training loss it needs, even between the close looks.
    detail = Detail.NONE
    #: Usual updates may be told to it as one, up to each whose number is a multiple of this.
    period = 1

    def look_changed(self, closely: bool) -> None:
        """A close look begins or ends."""

    def backward_started(self, event: BackwardStarted, part: Part) -> None:
        """Only during a close look."""

    def optimizer_met(self, optimizer: OptimizerInfo) -> None:
        """One that did not exist at the first backward pass is about to step."""

    def step_started(self, ends_epoch: bool) -> None:
        """The first optimizer of an update is about to step, so every rank has its gradients.

        Only during a close look, at what may be an epoch's last batch, or if it is wanted.
        """

    def updated(self, update: Update) -> None: ...

    def epoch_started(self, pass_: Pass) -> None: ...

    def epoch_ended(self) -> None: ...

    def model_wanted(self, wanted: bool) -> None:
        """From now on, or no longer, `module_called` is to get the forward passes."""

    def evaluated(self, evaluation: Evaluation) -> None: ...

    def failed(self, error: Exception) -> None:
        """Our own code has raised, and the interpreter gets no more events."""


CALLBACKS = [name for name, each in vars(Listener).items() if callable(each)]
