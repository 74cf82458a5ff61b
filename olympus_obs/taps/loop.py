"""One thread's loop, as the taps see it, and those who listen to it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..problems import warn
from . import private
from .backward import NOTE, Backward
from .census import Census
from .evaluation import Evaluation, Evaluations, Splits
from .losses import Detail, LossCall
from .passes import Feed, LoaderPass
from .updates import Update, Updates

_MOST_EARLY = 16
_MOST_CENSUSES = 32


class Deliberate(BaseException):
    """Carries an error that is meant for the user's code past the guard around ours."""


class Listener:
    """What a `Loop` tells. None of it may keep a tensor, a graph or a loader's batch."""

    detail = Detail.NONE

    def fetched(self, pass_: LoaderPass, seconds: float) -> None:
        """A loader gave a batch, after this long a wait."""

    def loss_called(self, call: LossCall, scores: Tensor, evaluation: Evaluation | None) -> None:
        """`evaluation` is what the call counts for, unless a backward pass follows."""

    def dropped_out(self, module: Module) -> None:
        """A module applied dropout outside training."""

    def backward_begins(self, backward: Backward) -> None: ...

    def step_begins(self, optimizer: Optimizer, has_closure: bool) -> None: ...

    def step_ended(self, optimizer: Optimizer) -> None: ...

    def updated(self, update: Update) -> None: ...

    def epoch_begins(self, pass_: LoaderPass) -> None: ...

    def epoch_ended(self) -> None: ...

    def pass_ended(self, pass_: LoaderPass) -> None:
        """A loader ran out that gave no batch to training."""

    def evaluated(self, evaluation: Evaluation) -> None: ...

    def group_ends(self) -> None:
        """The process group is about to be destroyed."""

    def failed(self, error: Exception) -> None:
        """Our own code raised. This listener is told no more."""
        warn(f"Observing has stopped at {type(error).__name__}: {error}. The loop goes on.")


class Loop:
    def __init__(self, timer: Callable[[], float]) -> None:
        self.timer = timer
        self.set_listeners(())
        #: The listeners that keep the taps in place, with those that have failed.
        self.holders: tuple[Listener, ...] = ()
        #: While true, the taps pass all calls on unseen, as they are ours or torch's own.
        self.busy = False
        #: The pass whose loader is at work.
        self.fetching: LoaderPass | None = None
        self.passes: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
        self.feed, self.updates = Feed(), Updates()
        self.splits, self._evaluations = Splits(), Evaluations()
        #: Counts of backward passes, of optimizers' steps, and of updates that were not skipped.
        self.backwards = self.steps = self.global_step = 0
        #: Seconds spent waiting for batches that train, and seconds spent on evaluation.
        self.waited = self.aside = 0.0
        self._unclaimed: dict[LoaderPass, float] = {}
        self._aside_until = self._trained_at = self._last_call = 0.0
        self._census: Census | None = None
        self._censuses = 0
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._depth = 0  # Of steps within steps.
        self._closure_calls = 0
        self._training_scores: weakref.ref[Tensor] | None = None
        self._awaits_backward = False
        self._held: Update | None = None
        self._early: list[Evaluation] | None = []

    def set_listeners(self, listeners: tuple[Listener, ...]) -> None:
        self.listeners = listeners
        self.detail = max((listener.detail for listener in listeners), default=Detail.NONE)
        self._calls: dict[str, list[tuple[Listener, Any]]] = {}

    def tell(self, event: str, *args: Any) -> None:
        if (calls := self._calls.get(event)) is None:
            idle = getattr(Listener, event)
            theirs = [each for each in self.listeners if getattr(type(each), event) is not idle]
            calls = self._calls[event] = [(each, getattr(each, event)) for each in theirs]
        for listener, call in calls:
            try:
                call(*args)
            except Exception as error:
                self.set_listeners(tuple(each for each in self.listeners if each is not listener))
                listener.failed(error)

    @property
    def census(self) -> Census:
        if self._census is None:
            self._census, self._censuses = Census(), self._censuses + 1
            self._known.update(self._census.optimizers())
        return self._census

    # Loaders

    def pass_begins(self, loader: Any) -> LoaderPass:
        self._close_stepless()
        self._end_evaluations(everything=len(self._evaluations) > _MOST_EARLY)
        self.feed.note_new_pass()
        return LoaderPass(loader, self.timer())

    def fetched(self, pass_: LoaderPass, batch: Any, seconds: float) -> None:
        self._close_stepless()
        if pass_ is self.feed.epoch and self.updates.open.optimizers:
            self._close_update()
        pass_.note_batch(batch)
        self.feed.note_batch(pass_)
        self._evaluations.latest, self._awaits_backward = pass_, False
        if pass_.trains:
            self.waited += seconds
        elif pass_.evaluates:
            self._note_aside(pass_.began)
        else:
            self._unclaimed = {pass_: self._unclaimed.get(pass_, 0.0) + seconds}
        self.tell("fetched", pass_, seconds)

    def exhausted(self, pass_: LoaderPass) -> None:
        if pass_.ended:
            return
        pass_.ended = True
        if not pass_.trains:
            if not pass_.may_train():
                self._note_aside(pass_.began)
            self.tell("pass_ended", pass_)
            self._end_evaluations(everything=False)
        elif pass_ is self.feed.epoch and not pass_.lead:
            self._end_epoch()

    def _note_aside(self, since: float) -> None:
        now = self.timer()
        self.aside += now - max(since, self._aside_until, self._trained_at)
        self._aside_until = now

    def _end_epoch(self) -> None:
        self._close_stepless()
        if self.updates.open.optimizers:
            self._close_update()
        if self.feed.epoch is not None:
            self.feed.end_epoch()
            self._release_held()
            self.tell("epoch_ended")

    # Losses

    def loss_called(
        self, kernel: private.LossKernel, args: tuple[Any, ...], result: Tensor
    ) -> None:
        self._close_stepless(within_batch=True)
        scores: Tensor = args[0]
        node: Any = result.grad_fn
        if not private.is_local(scores) or private.in_custom_forward():
            return
        call = LossCall(kernel.name, private.REDUCTIONS[args[kernel.reduction]], args)
        pass_ = self._evaluations.current_pass()
        counts = pass_ is not None or (node is None and not self._is_of_training(scores))
        if call.classifies and self.detail and len(args) > 4 and (counts or node is not None):
            call.read_classes(args, self.detail)
        if node is not None:
            node.metadata[NOTE], call.pass_ = call, pass_
            self._training_scores, self._awaits_backward = weakref.ref(scores), pass_ is None
        evaluation = None
        if counts:
            evaluation = self._evaluations.add(pass_, call, result)
            if pass_ is not None:
                pass_.scored = pass_.scored or not pass_.ended or node is None
                pass_.scored_plainly = not evaluation.has_graph
            if not evaluation.has_graph and (evaluation.calls > 1 or (pass_ and pass_.evaluates)):
                self._note_aside(pass_.began if pass_ else self._last_call)
            self._last_call = self.timer()
        self.tell("loss_called", call, scores, evaluation)

    def may_be_evaluating(self) -> bool:
        latest = self._evaluations.latest
        return not torch.is_grad_enabled() or (latest is not None and not latest.trains)

    def dropped_out(self, frame: FrameType) -> None:
        """`frame` is that of the function in `torch.nn.functional`, which a module has called."""
        module = frame.f_back and frame.f_back.f_locals.get("self")
        if isinstance(module, Module):
            self.tell("dropped_out", module)

    def _is_of_training(self, scores: Tensor) -> bool:
        """A loss that the loop takes along the way, to print it, is no evaluation."""
        trained = None if self._training_scores is None else self._training_scores()
        if trained is not None and trained.data_ptr() == scores.data_ptr():
            return True
        return self._awaits_backward and trained is not None

    def _end_evaluations(self, everything: bool) -> None:
        for evaluation in self._evaluations.take(everything):
            pass_ = evaluation.pass_
            if pass_ is not None and pass_.trains:
                continue
            if self._early is None:
                self._release_held()
                self.tell("evaluated", evaluation)
            elif pass_ is None or pass_.complete:  # Before training, less is only a trial run.
                self._early = [*self._early[-_MOST_EARLY:], evaluation]

    # Backward passes and steps

    def backward_begins(
        self, tensors: tuple[Any, ...], has_gradient: bool, inputs: Any
    ) -> Backward | None:
        self._close_stepless(within_batch=True)
        backward = Backward(tensors, has_gradient)
        if self.updates.is_for_an_input(backward, inputs, self.census):
            return None
        self.backwards += 1
        self._awaits_backward = False
        backward.passes, backward.size = self._claim(self._summed_up(backward))
        if not (self._depth and self._closure_calls):
            self.updates.before_backward(backward, self.census)
        self.tell("backward_begins", backward)
        return backward

    def _claim(self, known: LoaderPass | None) -> tuple[list[LoaderPass], int]:
        """The passes that feed the training under way, and the size of a batch that is new."""
        passes, starting = self.feed.claim(known)
        if len(self._evaluations):
            self._end_evaluations(everything=True)
        if starting is not None:
            self._end_epoch()
            self.feed.epoch = starting
            self.tell("epoch_begins", starting)
        self._evaluations.latest = first = passes[0] if passes else None
        if first is None:
            return passes, 0
        self.waited += self._unclaimed.pop(first, 0.0)
        return passes, first.sizes.popleft() if first.sizes else 0

    def _summed_up(self, backward: Backward) -> LoaderPass | None:
        """The pass whose losses this one adds up, in a loop that steps once an epoch."""
        last = self._evaluations.latest
        if last is not None and last.ended and any(c.pass_ is last for c in backward.terms):
            return last
        return None

    def backward_ended(self, backward: Backward) -> None:
        backward.release()
        self._trained_at = self.timer()
        self._closure_calls += bool(self._depth)
        if self._depth and self._closure_calls > 1:  # The first is the loss that `step` returns.
            backward.forget_batch()
        else:
            self.updates.after_backward(backward)

    def step_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        # A step that raised has left the count too high, so the stack decides.
        self._depth = private.steps_under_way() if self._depth else 1
        if self._depth > 1:
            return
        self._closure_calls = 0
        self._meet(optimizer)
        if not self.backwards and not has_closure:  # As with `torch.autograd.grad`.
            self.splits.note_training(self._claim(None)[0])
        self.tell("step_begins", optimizer, has_closure)

    def _meet(self, optimizer: Optimizer) -> None:
        if optimizer not in self._known:
            self._known.add(optimizer)
            if self._censuses < _MOST_CENSUSES:
                self._census = None
        if any(optimizer is each for each in self.updates.open.optimizers):
            self._close_update()

    def step_ended(self, optimizer: Optimizer) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            self.steps += 1
            self.tell("step_ended", optimizer)
            self._note_step(optimizer, skipped=False)

    def step_skipped(self, optimizer: Optimizer) -> None:
        self._meet(optimizer)
        self._note_step(optimizer, skipped=True)

    def _note_step(self, optimizer: Optimizer, skipped: bool) -> None:
        self.updates.note_step(optimizer, skipped)
        if self.updates.all_have_stepped():
            self._close_update()

    def _close_stepless(self, within_batch: bool = False) -> None:
        if not self._depth and self.updates.needs_no_step(within_batch):
            self._close_update(with_parts=True)

    def _close_update(self, with_parts: bool = False) -> None:
        update = self.updates.close(with_parts)
        self.global_step += not update.skipped
        for turn in update.turns:
            self.splits.note_training(p for part in turn.parts for p in part.passes)
        if self.updates.may_be_short(update):
            self._held = update
            return
        self.updates.name_losses(update)
        self._release_held()
        self._send(update)
        epoch = self.feed.epoch
        if epoch is not None and epoch.ended and not epoch.sizes:
            self._end_epoch()

    def _release_held(self) -> None:
        if (held := self._held) is not None:
            self._held = None
            self.updates.name_losses(held)
            self._send(held)

    def _send(self, update: Update) -> None:
        # Only now is it known which data is held out, and what the training loss is.
        early, self._early = self._early, None
        for evaluation in early or ():
            self.tell("evaluated", evaluation)
        try:
            self.tell("updated", update)
        finally:
            for turn in update.turns:
                for part in turn.parts:
                    part.forget_batch()
        self._trained_at = self.timer()

    def flush(self) -> None:
        """Tells all that was waiting for the loop's next move."""
        self._close_stepless()
        if self.updates.open.optimizers:
            self._close_update()
        self._release_held()
        self._end_evaluations(everything=True)
        if self.feed.epoch_is_whole():
            self._end_epoch()
