"""What all rules may know of the run. Each fact is gathered once."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..models import is_sharded
from ..observers.view import Clock, RunView
from ..probes.census import Census
from ..probes.events import LossCall
from ..script.interpreter import Interpreter
from ..script.passes import Pass
from .findings import user_line
from .models import Trained, describe, trained_by

# Numbers on a device wait for a log's row or an epoch's end. With neither, they wait for this many.
_MOST_UNREAD = 1000
# A script may build a new model or optimizer for each update.
_MOST_CENSUSES = 16
# The updates by which the rules together may lengthen the close looks, apart from 1 in 100.
_EXTRA_LOOKS = 512

Judge = Callable[..., object]


class Facts:
    """A rule has it as `self.facts`."""

    interpreter: Interpreter

    def __init__(self) -> None:
        #: The number of the latest update that the loop began, as the list counts.
        self.step = 1
        #: Counts since `Health` began to watch: optimizers' steps that were not held back, and
        #: finished epochs.
        self.steps = self.epochs = 0
        #: The most updates that an epoch has had. 0 before the first has ended.
        self.epoch_length = 0
        #: How often the trained weights were seen to be replaced, by a load or a new start.
        self.restarts = 0
        #: False once so many are alive, as with one for each sample, that new ones are left out.
        self.knows_all_optimizers = True
        #: The codes that have been reported, or are ignored.
        self.found: set[str] = set()
        #: The tensors that optimizers or backward passes have trained, by their ids.
        self.trained: dict[int, weakref.ref[Any]] = {}
        #: The parameters that a state dict has filled, by their ids.
        self.loaded: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: The only loss of torch's own in the latest backward pass that was looked at.
        self.only_loss: LossCall | None = None
        #: Whether that loss has one class, or one yes or no, for each sample.
        self.classifies = False
        #: The `GradScaler` of the latest step that was looked at, held weakly.
        self.scaler: Callable[[], Any] | None = None
        #: The step of the latest inference with no loader, even if no rule was told of it.
        self.inferred_at = -math.inf
        #: The list's own, once its run has begun.
        self.clock: Clock | None = None
        self.run: RunView | None = None
        self.ranks, self.is_resumed = 1, False
        self._earlier = (0, 0)
        self._census: Census | None = None
        self._censuses = self._extra = 0
        self._models: weakref.WeakKeyDictionary[Optimizer, list[Trained]]
        self._models = weakref.WeakKeyDictionary()
        self.unread: list[tuple[Sequence[Any], Judge]] = []
        #: What waits for a loss to be sent backward, by the number of its call.
        self.awaited: list[tuple[int, Judge]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of a rule knows no run.

    def follow(self, interpreter: Interpreter) -> None:
        """The counts go on from those of the interpreter before."""
        if not hasattr(self, "interpreter"):
            self._earlier = -interpreter.rounds.closed, -interpreter.backwards
        elif interpreter is not self.interpreter:
            closed, backwards = interpreter.rounds.closed, interpreter.backwards
            self._earlier = self.updates - closed, self.backwards - backwards
        self.interpreter = interpreter

    # The loop

    @property
    def updates(self) -> int:
        """Those that have ended since `Health` began to watch."""
        return self._earlier[0] + self.interpreter.rounds.closed

    @property
    def backwards(self) -> int:
        return self._earlier[1] + self.interpreter.backwards

    @property
    def has_epochs(self) -> bool:
        is_open = self.clock is not None and self.clock.epoch_open
        return bool(self.epochs or self.interpreter.feed.epoch or is_open)

    @property
    def has_rivals(self) -> bool:
        """Whether several optimizers have losses of their own, as those of a GAN do."""
        return self.interpreter.rounds.several

    def is_trained(self, tensors: Iterable[Tensor | None]) -> bool:
        """Whether any of them is."""
        for tensor in tensors:
            if (known := self.trained.get(id(tensor))) is not None and known() is tensor:
                return True
        return False

    def is_held_out(self, pass_: Pass) -> bool:
        return self.interpreter.is_held_out(pass_)

    @staticmethod
    def line() -> str:
        """The line of the user's code that is running, such as " (train.py, line 31)"."""
        return user_line()

    def look_closely(self, updates: int = 2) -> None:
        """Lengthens the close look under way to so many more updates, within a budget."""
        looks = self.interpreter.looks
        extra = updates - looks.left * looks.closely
        if extra > 0 and self._extra < _EXTRA_LOOKS + self.updates // 100:
            self._extra += extra
            looks.look(updates)

    # Models and schedulers

    @property
    def census(self) -> Census:
        if self._census is None:
            self._census = Census()
        return self._census

    def take_census(self, known: Census | None, optimizer: Optimizer | None = None) -> None:
        """`known` is that of the probes. It serves unless `optimizer` is newer."""
        for census in filter(None, (self._census, known)):
            if optimizer is None or any(each is optimizer for each in census.optimizers()):
                self._census = census
                return
        if self._censuses < _MOST_CENSUSES:
            self._census, self._censuses = None, self._censuses + 1

    def describe(self, parameters: Sequence[Tensor]) -> str:
        """Such as "fc.weight and fc.bias in Net"."""
        return describe(parameters, self.census)

    def modules(self) -> list[Module]:
        return self.census.modules()

    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.modules()))

    def trained_by(self, optimizer: Optimizer) -> list[Trained]:
        if (models := self._models.get(optimizer)) is None:
            models = self._models[optimizer] = trained_by(optimizer, self.census)
        return models

    def schedulers_of(self, optimizer: Optimizer) -> list[LRScheduler]:
        return [each for each in self.census.schedulers() if each.optimizer is optimizer]

    # Reading a device

    def read(self, values: Sequence[Any], judge: Judge) -> None:
        on_device = False
        for value in values:
            on_device = on_device or (isinstance(value, Tensor) and not value.is_cpu)
        if on_device or self.unread:
            # The loop may fill the same tensors with its next batch.
            values = [v.detach().clone() if isinstance(v, Tensor) else v for v in values]
            self.unread.append((values, judge))
            if len(self.unread) > _MOST_UNREAD:
                self.read_device()
        else:
            judge(*[v.tolist() if isinstance(v, Tensor) else v for v in values])

    def read_device(self) -> None:
        """All that waits is fetched at once."""
        unread, self.unread = self.unread, []
        tensors = [v for values, _ in unread for v in values if isinstance(v, Tensor)]
        tensors = [each for each in tensors if not each.is_cpu]
        flat = [each.to(tensors[0].device, torch.float32).flatten() for each in tensors]
        fetched = torch.tensor(torch.cat(flat).tolist() if flat else [])
        parts = iter(fetched.split([each.numel() for each in tensors]))

        def plain(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return (value if value.is_cpu else next(parts).view(value.shape)).tolist()

        for values, judge in unread:
            judge(*map(plain, values))
