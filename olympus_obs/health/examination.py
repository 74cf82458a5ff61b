"""One run under one `Health`: it gathers the facts from the probes, and tells the rules."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..listening import Connection, listen
from ..observers.host import Host
from ..probes import events, private
from ..probes.census import parameters_of
from ..probes.stream import LOCAL, Handlers
from ..probes.subscribing import Subscription
from ..ranks import IN_PASSING
from ..script.listener import Listener
from ..script.looks import AFTER_A_CHANGE
from ..script.updates import Part
from .facts import Facts
from .inferences import Inferences
from .records import BackwardPass, Inputs, SeenLoss
from .rule import HOOKS, Rule
from .tensors import is_readable

_MOST_TRAINED = 100_000
_MOST_AWAITED = 64
_MOST_OPTIMIZERS = 32


class Examination(Listener):
    """The probes hold it, so `record` and `complain` must not hold the `Health`."""

    connection: Connection
    period = sys.maxsize

    def __init__(
        self,
        rules: Iterable[Rule],
        record: Callable[[str, str, int], None],
        complain: Callable[[str], None],
    ) -> None:
        self.facts, self._record, self._complain = Facts(), record, complain
        self.is_close, self._follows_change = False, True
        self._rules, self._inferences = list(rules), Inferences(self.facts)
        self._subscriptions: dict[str, Subscription] = {}
        self._optimizers: set[int] = set()
        self._epochs = {"interpreter": 0, "list": 0}
        self._epoch_began = 0
        #: The number of the latest loss over classes or yes and no, and how many targets it had.
        self._labelled = (-1, 0)
        #: A weight of the latest optimizer, and the step after which the model last began anew.
        self._weight: Callable[[], Any] | None = None
        self._restarted_at = -1
        self._has_started = False
        for rule in self._rules:
            rule.join(self.facts, self)
        self._plan()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of a list watches nothing until it is run.

    # Rules

    def _plan(self) -> None:
        self._rules = [rule for rule in self._rules if rule.code not in self.facts.found]
        self._hooks = {
            name: [r for r in self._rules if getattr(type(r), name) is not getattr(Rule, name)]
            for name in HOOKS
        }

    def tell(self, name: str, *args: Any) -> None:
        for rule in self._hooks[name]:
            try:
                getattr(rule, name)(*args)
            except Exception as error:
                self._switch_off(rule, error)

    def guarded(self, rule: Rule, function: Callable[..., object], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            return self._switch_off(rule, error)

    def _switch_off(self, rule: Rule, error: Exception) -> None:
        if any(each is rule for each in self._rules):
            self.stop(rule)
            name = type(error).__name__
            self._complain(f"Health no longer looks for {rule.code}, after {name}: {error}.")

    def stop(self, rule: Rule) -> None:
        self._rules = [each for each in self._rules if each is not rule]
        self._plan()

    def leave_out(self, codes: Iterable[str]) -> None:
        self.facts.found.update(codes)
        self._plan()

    def report(self, rule: Rule, message: str, step: int | None) -> None:
        if rule.code not in self.facts.found:
            self.leave_out([rule.code])
            self._record(rule.code, message, self.facts.step if step is None else step)

    # Probes

    def connect(self, timer: Callable[[], float]) -> None:
        """To the calling thread's loop."""
        self.disconnect()
        self.connection = listen(self, timer)
        self.facts.follow(self.connection.interpreter)
        always: Handlers = {
            events.StepEnded: self._step_ended,
            events.Repeated: self._repeated,
            events.PassStarted: self._pass_started,
            events.InferenceBegins: self._inference_begins,
            events.StateTaken: partial(self.tell, "state_taken"),
            events.StateLoaded: self._state_loaded,
            events.PlateauStepped: partial(self.tell, "plateau_stepped"),
            events.WorkersDrew: partial(self.tell, "workers_drew"),
        }
        # Ahead of the interpreter, which ends the update, and with it maybe the close look.
        self._subscriptions["always"] = Subscription(always, self.failed, first=True, waits=True)
        if not self._has_started:
            self._has_started = True
            self.connection.call(self.tell, "start")
        self.look_changed(self.connection.interpreter.looks.closely)

    def disconnect(self) -> None:
        if self._subscriptions and self.connection.stream is LOCAL.stream:
            self.connection.call(type(None))  # The steps that were held back count too.
        self.is_close = False
        while self._subscriptions:
            self._subscriptions.popitem()[1].close()
        if hasattr(self, "connection"):
            self.connection.remove(self)

    def failed(self, error: Exception) -> None:
        self.disconnect()
        self._complain(f"Health has stopped, after {type(error).__name__}: {error}.")

    def _follow(self, name: str, handlers: Handlers, wanted: bool) -> None:
        if wanted and name not in self._subscriptions:
            self._subscriptions[name] = Subscription(handlers, self.failed)
        elif not wanted and name in self._subscriptions:
            self._subscriptions.pop(name).close()

    def look_changed(self, closely: bool) -> None:
        self.is_close = closely
        handlers: Handlers = {
            events.LossCalled: self._loss_called,
            events.BackwardEnded: partial(self.tell, "backward_ended"),
            events.GradientsClipped: partial(self.tell, "gradients_clipped"),
        }
        self._follow("close", handlers, closely)
        # Ranks may average their weights after any step.
        steps: Handlers = {events.StepStarted: self._step_started}
        self._follow("steps", steps, closely or self.facts.ranks > 1)
        self._follows_change = self._follows_change and closely
        self._follow_model()
        if closely:
            self._count_step(begun=0)
            self.tell("look_started")
        else:
            self._end_round()

    def _follow_model(self) -> None:
        wanted = self.is_close and self._follows_change
        data: Handlers = {events.BatchFetched: self._batch_fetched, events.Shown: self._shown}
        self._follow("data", data, wanted)
        # Not before training, since the script may yet compile its model.
        wanted = wanted and bool(self.facts.trained)
        self._follow("model", {events.ModelRan: self._model_ran}, wanted)

    def _look_at_change(self, updates: int = AFTER_A_CHANGE) -> None:
        """Only such a look has the batches and the forward passes, which cost the most."""
        self._follows_change = True
        self.facts.interpreter.looks.look(updates)
        self._follow_model()

    # Data and forward passes

    def _pass_started(self, event: events.PassStarted) -> None:
        self._look_at_change()

    def _inference_begins(self, event: events.InferenceBegins) -> None:
        if self._inferences.is_due:
            self._look_at_change(1)
        elif not self.is_close:
            self._inferences.rounds += 1

    def _batch_fetched(self, event: events.BatchFetched) -> None:
        pass_ = self.facts.interpreter.feed.latest
        if pass_ is not None and (batch := self._inferences.note_batch(event, pass_)) is not None:
            self.tell("batch_fetched", batch)

    def _shown(self, shown: events.Shown) -> None:
        self._inferences.note_shown(shown.event)

    def _model_ran(self, event: events.ModelRan) -> None:
        if (forward := self._inferences.note_call(event.call())) is not None:  # type: ignore[arg-type]
            self.tell("forward_ended", forward)

    def _loss_called(self, event: events.LossCalled) -> None:
        references: Any = event.input, event.target, event.result
        given, target, result = map(operator.call, references)
        self._inferences.note_unseen_call()
        if (inference := self._inferences.latest) is not None:
            inference.has_loss = True
        if isinstance(target, Tensor) and private.is_local(target):
            if event.has_graph and (event.call.classes or "binary_cross" in event.call.name):
                self._labelled = event.call.number, target.numel()
            del self.facts.awaited[:-_MOST_AWAITED]
            loss = SeenLoss(event.call, given, target, result, event.is_weighted, inference)
            self.tell("loss_called", loss)

    def _end_round(self, roots: Iterable[Tensor] = ()) -> list[Inputs]:
        inferences, inputs = self._inferences.end_round(list(roots))
        if inferences:
            self.tell("inferred", inferences)
        return inputs

    # Backward passes and steps

    def _count_step(self, begun: int = 1) -> None:
        facts, clock = self.facts, self.facts.clock
        step = (clock or facts.interpreter).global_step
        if clock and clock.has_epochs and not step:  # A list may hear only of epochs.
            step = facts.updates
        facts.step = max(1, step + begun)

    def backward_started(self, event: events.BackwardStarted, part: Part) -> None:
        facts, reach = self.facts, event.reach
        roots: list[Any] = list(map(operator.call, reach.roots if reach else ()))
        inputs = self._end_round(roots) if self._follows_change else []
        self._count_step()
        self._note_restart()
        if reach is None:  # The look began only with this pass.
            return
        if not facts.trained:
            facts.take_census(self.connection.stream.witness.census)
        self._note_trained(reach.leaves)
        facts.only_loss = reach.calls[0] if len(reach.calls) == 1 else None
        if inputs:
            call, samples = facts.only_loss, inputs[0].shape[0]
            facts.classifies = call is not None and self._labelled == (call.number, samples)
        backward = BackwardPass(
            roots,
            list(map(operator.call, reach.leaves.values())),  # type: ignore[arg-type]
            event.time,
            event.loss,
            reach.calls,
            inputs,
            part.passes[0] if part.passes else None,
            bool(part.size),
            bool(event.cleared and facts.interpreter.rounds.discarded),
        )
        if backward.follows_discarded and not self._follows_change:
            self._look_at_change()  # Only the inputs show whether it was another batch.
        awaited, facts.awaited = facts.awaited, []
        numbers = set(map(operator.itemgetter(0), reach.calls))
        for number, action in awaited:
            if number in numbers:
                action(backward)
        self.tell("backward_started", backward)

    def _note_trained(self, tensors: dict[int, weakref.ref[Any]]) -> None:
        if len(self.facts.trained) > _MOST_TRAINED:
            self.facts.trained.clear()
        is_first = not self.facts.trained
        self.facts.trained.update(tensors)
        if is_first:
            self._follow_model()

    def _step_started(self, event: events.StepStarted) -> None:
        if self.connection.stream.connection is not self.connection:  # The interpreter has failed.
            return self.disconnect()
        self._note_restart()
        self._count_step()
        if event.optimizer.number not in self._optimizers:
            self.optimizer_met(event.optimizer)

    def optimizer_met(self, optimizer: events.OptimizerInfo) -> None:
        if optimizer.number in self._optimizers:
            return
        facts, witness = self.facts, self.connection.stream.witness
        if len(self._optimizers) >= _MOST_OPTIMIZERS:
            facts.knows_all_optimizers = False
            return
        live: Optimizer = optimizer.reference()  # type: ignore[assignment,misc]
        self._optimizers.add(optimizer.number)
        weakref.finalize(live, self._optimizers.discard, optimizer.number)
        self._look_at_change()
        self._count_step()
        self._note_restart()
        facts.take_census(witness and witness.census, live)
        self._note_trained({id(each): weakref.ref(each) for each in parameters_of(live)})
        self._inferences.rounds = 0
        facts.restarts += self._weight is not None and self._weight() is None
        weights = (each for each in parameters_of(live) if each.requires_grad)
        if (weight := next(filter(is_readable, weights), None)) is not None:
            self._weight = weakref.ref(weight)
        self.tell("optimizer_found", live)

    def _step_ended(self, event: events.StepEnded) -> None:
        if event.optimizer.number not in self._optimizers:
            self.optimizer_met(event.optimizer)
        if event.skipped:
            return
        self.facts.steps += 1
        if self.is_close and event.optimizer.number in self._optimizers:
            self.facts.scaler = event.scaler
            self.tell("step_ended", event.optimizer.reference())  # type: ignore[misc]

    def _repeated(self, event: events.Repeated) -> None:
        self.facts.steps += len(event.sizes)

    def _note_restart(self) -> None:
        """Between two steps, only a load or a new start changes the weights."""
        stream = self.connection.stream
        if stream.steps != self._restarted_at and stream.witness and stream.witness.is_rewritten():
            self.facts.restarts, self._restarted_at = self.facts.restarts + 1, stream.steps

    def _state_loaded(self, event: events.StateLoaded) -> None:
        module: Any = event.module()
        missing = set(event.missing)
        filled = {id(each): each for name, each in module.named_parameters() if name not in missing}
        self.facts.loaded.update(filled)
        self.tell("state_loaded", event)

    # Epochs and the end

    def epoch_ended(self, counter: str = "interpreter") -> None:
        """The list and the interpreter may both tell of one epoch, or either alone."""
        facts = self.facts
        self._epochs[counter] += 1
        if self._epochs[counter] > facts.epochs:
            facts.epochs += 1
            facts.epoch_length = max(facts.epoch_length, facts.updates - self._epoch_began)
            self._epoch_began = facts.updates
            self._look_at_change()
            self.tell("epoch_ended")

    def meet_ranks(self, observers: Host, at_end: bool = False) -> None:
        """A rule may have stopped on one rank alone, so the ranks meet whatever rules are left."""
        step, rules = observers.clock.global_step, self._hooks["share_with_ranks"]
        own = {rule.code: self.guarded(rule, rule.share_with_ranks, step, at_end) for rule in rules}
        shares = observers.ranks.gather("Health's last look" if at_end else IN_PASSING, own)
        for rule in self._hooks["compare_ranks"]:
            self.guarded(rule, rule.compare_ranks, [each.get(rule.code) for each in shares], at_end)

    def end_run(self) -> None:
        self._count_step(begun=0)
        self._end_round()
        self.facts.read_device()
        self.tell("run_ended")
        self.facts.read_device()
