"""Reading one thread's events as updates, epochs and evaluations, and telling listeners of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..probes import events
from .attribution import OpenEvaluations
from .evaluations import Evaluation
from .listener import CALLBACKS, Listener
from .looks import Looks
from .models import Model, Models
from .passes import OPEN, TRAINED, TRAINING, TRAINS, Feed, Pass
from .splits import Splits
from .timesheet import PHASES, Timesheet
from .updates import Part, Rounds, Turn, Update

# So many backward passes with no update count as one, for the schedule of close looks.
_PASSES_AN_UPDATE = 16
# With no optimizer and no sign of an update, so many backward passes are an update each.
_MOST_UNSTEPPED = 64
_MOST_EARLY = 16
_MOST_MODULE_CALLS = 10_000


class Interpreter:
    def __init__(self, attention: events.Attention | None = None) -> None:
        self.attention = attention or events.Attention()
        self.feed, self.rounds, self.splits = Feed(), Rounds(), Splits()
        self.models = Models()
        self.looks, self.timesheet = Looks(self._look_changed), Timesheet()
        #: Counts of backward passes, of optimizers' steps, of finished epochs, of updates that
        #: were not skipped, and of evaluations that were left out since they may mix splits.
        self.backwards = self.steps = self.epochs = self.global_step = self.blends = 0
        #: The mode of the trained model at the latest backward pass. None before the first.
        self.in_eval_mode: bool | None = None
        #: A listener sets it to be told of the next step's start.
        self.is_step_wanted = False
        self._set_aside: events.BackwardStarted | None = None
        self._is_rewritten = False
        self._evaluations = OpenEvaluations()
        #: The modules that have run for a new pass's first batch, while that is being watched.
        self._ran: list[events.ModuleCalled] | None = None
        #: What waits for the first update, which shows what is held out and what the loss is; and
        #: that update itself, if only the second can show whether it was a short one.
        self._early: list[Evaluation] | None = []
        self._held: list[Turn] | None = None
        self.attention.closely = True
        self.set_listeners(())

    def handlers(self) -> dict[type, Callable[[Any], None]]:
        return {
            events.PassStarted: self.feed.start_pass,
            events.BatchFetched: self.batch_fetched,
            events.PassEnded: self.pass_ended,
            events.LossCalled: self.loss_called,
            events.OptimizersFound: self.rounds.expect,
            events.BackwardStarted: self.backward_started,
            events.BackwardFailed: self.rounds.drop_part,
            events.WeightsMoved: self.rounds.note_move,
            events.StepStarted: self.step_started,
            events.StepEnded: self.step_ended,
            events.Repeated: self.repeated,
        }

    def set_listeners(self, listeners: tuple[Listener, ...]) -> None:
        self.listeners = listeners
        self._callbacks: dict[str, list[Callable[..., None]]] = {
            name: [
                getattr(each, name)
                for each in listeners
                if getattr(type(each), name) is not getattr(Listener, name)
            ]
            for name in CALLBACKS
        }

    def _tell(self, name: str, *args: Any) -> None:
        for callback in self._callbacks[name]:
            callback(*args)

    def _look_changed(self, closely: bool) -> None:
        self.attention.closely = closely or self.rounds.interleaves
        self._tell("look_changed", closely)

    # Loaders

    def batch_fetched(self, event: events.BatchFetched) -> None:
        feed, rounds, sheet, attention = self.feed, self.rounds, self.timesheet, self.attention
        if (pass_ := feed.note_batch(event)) is None:
            return
        if rounds.moved is not None and rounds.is_done_by_hand():
            self._close_by_hand()
        if rounds.turns and (pass_ is feed.epoch or not event.grad_enabled):
            self._close()
        if self._ran is not None:
            self._watch_model(False)
        if pass_.state is TRAINING:
            attention.evaluating, attention.samples, sheet.mark = False, 0, event.ended
            sheet.seconds["data"] += event.ended - event.began
            return
        attention.evaluating, attention.samples = True, event.size * pass_.start.sharded
        if pass_.batches == 1 or pass_.kept:
            pass_.keep(event)
        if pass_.batches == 1:
            gap = sheet.take(event.began)
            sheet.idle += gap if feed.epoch is None or feed.epoch.is_complete else 0.0
            self.looks.look()
            self._finish_evaluations(self._is_over)
            if not event.grad_enabled or (self.backwards and pass_.source != feed.source):
                self._watch_model(True)
        sheet.add_to_pass(pass_, event.ended)

    def pass_ended(self, event: events.PassEnded) -> None:
        if (pass_ := self.feed.end_pass(event)) is None:
            return
        if pass_ is self.feed.epoch and event.exhausted:
            if self.rounds.is_done_by_hand():
                self._close_by_hand()
            if self.rounds.turns and not pass_.unused:
                self._close()
            self._end_epoch_if_used_up()
        elif pass_.state in TRAINS:
            self._end_epoch_if_used_up()
        else:
            if pass_ is self.feed.latest:
                self.timesheet.add_to_pass(pass_, event.time)
            if (evaluation := self._evaluations.by_key.get(pass_)) is not None:
                self.feed.fresh = [each for each in self.feed.fresh if each is not pass_]
                if not (evaluation.lags and event.exhausted):
                    self._finish_evaluations(self._is_over)

    def _end_epoch_if_used_up(self) -> None:
        """A loop may read ahead, or step only once its loader has run out."""
        rounds = self.rounds
        if self.feed.is_used_up() and not rounds.turns and not (rounds.parts and rounds.slots):
            self._end_epoch()

    def _end_epoch(self) -> None:
        self._close_all()
        if self.feed.end_epoch():
            self._release_held()
            self.epochs += 1
            self._tell("epoch_ended")

    # Evaluations

    def _watch_model(self, wanted: bool) -> None:
        self._ran = [] if wanted else None
        self._tell("model_wanted", wanted)

    def module_called(self, event: events.ModuleCalled) -> None:
        if self._ran is not None and len(self._ran) < _MOST_MODULE_CALLS:
            self._ran.append(event)

    def loss_called(self, event: events.LossCalled) -> None:
        feed, rounds, evaluations = self.feed, self.rounds, self._evaluations
        if rounds.moved is not None and rounds.is_done_by_hand(same_batch=not feed.fresh):
            self._close_by_hand()
        awaited, pass_, evaluation = feed.awaits_backward, feed.latest, None
        feed.is_scored = True
        if event.sums is not None:
            step = self.global_step + bool(rounds.turns)
            if pass_ is not None and pass_.state not in TRAINS:
                evaluation = evaluations.add_to_pass(pass_, event, step)
            # A loss of what is about to be trained on, or has just been, is only for printing.
            is_aside = event.repeats_input or (event.beside_graph and awaited)
            if evaluation is None and (event.in_eval_mode if event.has_graph else not is_aside):
                evaluation = evaluations.add_to_replay(event, step)
                evaluation = evaluation or evaluations.add_to_site(
                    event, step, feed.training_size()
                )
                if evaluation is not None and not (event.has_graph and self.in_eval_mode):
                    seconds = self.timesheet.take(event.time)  # Before training, that is set-up.
                    self.timesheet.add_evaluation(seconds * bool(self.backwards))
                    self.looks.look(1)
        feed.awaits_backward = awaited or (event.has_graph and evaluation is None)
        if self._ran is not None:
            if evaluation is not None:
                ran = {id(each.module): each for each in self._ran}.values()
                evaluation.weights |= {
                    i: each.module for each in self._ran for i in each.parameters
                }
                evaluation.held.update(*(each.held() for each in ran))
                evaluation.are_back = event.are_back
            self._watch_model(False)

    def _is_over(self, evaluation: Evaluation) -> bool:
        """Some wait for the next backward pass. That may use one with a graph, or train its model;
        and by then, weights that were swapped for their average are back.
        """
        pass_ = evaluation.pass_
        if (
            evaluation.has_graph
            or evaluation.goes_on
            or (pass_ is not None and pass_.state in OPEN)
        ):
            return False
        return evaluation.are_back is None and self._model_of(evaluation).is_trained

    def _model_of(self, evaluation: Evaluation) -> Model:
        site = evaluation.place and evaluation.place.site
        is_swapped = evaluation.are_back is not None and evaluation.are_back()
        return self.models.that_ran(evaluation.weights, evaluation.held, site, is_swapped)

    def is_held_out(self, pass_: Pass) -> bool:
        """From the model that was trained last."""
        return self.splits.is_held_out(pass_, self.models.present)

    def _finish_evaluations(self, is_over: Callable[[Evaluation], bool] | None = None) -> None:
        taken = self._evaluations.take(is_over) if self._evaluations.by_key else []
        for evaluation in taken:
            pass_ = evaluation.pass_
            if pass_ is not None:
                self.timesheet.settle(pass_)
                self.feed.forget(pass_)
            if self.rounds.turns:
                self._close()
            if self._early is None:
                self._publish(evaluation)
            elif pass_ is None or pass_.is_complete:  # Before training, less is only a trial run.
                self._early = [*self._early[-_MOST_EARLY:], evaluation]

    def _publish(self, evaluation: Evaluation) -> None:
        epoch = self.feed.epoch
        is_used_up = epoch is not None and epoch.is_complete and not epoch.unused
        if is_used_up and evaluation.step and not (self.rounds.parts and self.rounds.slots):
            self._end_epoch()
        self._release_held()
        if self._evaluations.may_mix_splits(evaluation):
            self.blends += 1
        elif name := self.splits.name(evaluation, self._model_of(evaluation)):
            evaluation.name = name
            self._tell("evaluated", evaluation)

    # Backward passes

    def backward_started(self, event: events.BackwardStarted) -> None:
        feed, rounds, sheet = self.feed, self.rounds, self.timesheet
        if event.in_eval_mode is not self.in_eval_mode:
            if self.in_eval_mode is False and self._is_evaluating():
                self._set_aside = event  # It is for an attack or a saliency map, or a step follows.
                return
            self.in_eval_mode = event.in_eval_mode
            self.looks.look()
        if sheet.mark is not None and event.time > sheet.mark:
            sheet.seconds["forward"] += event.time - sheet.mark
        sheet.mark, self._set_aside = event.time, None
        if rounds.parts and not rounds.closure_passes:
            self._settle_parts(event.cleared)
        if self._ran is not None:
            self._watch_model(False)
        loss, leaves, calls = event.loss, None, ()
        if event.reach is not None:
            leaves, calls = frozenset(event.reach.leaves), event.reach.calls  # type: ignore[assignment]
            self.models.note_training(event.reach.leaves)
        if event.place is not None:
            self._evaluations.training_loops = event.place.loops
        epoch = feed.epoch
        if epoch is not None and feed.fresh == [epoch] and not self._evaluations.by_key:
            passes, size = feed.fresh, epoch.unused.popleft() if epoch.unused else 0
            feed.fresh, feed.latest, feed.awaits_backward = [], None, False
            epoch.uses += 1
        else:
            terms = () if loss is None else loss.terms
            passes, size = self._claim(calls or [term.call for term in terms])
        if event.reach is not None:
            self.splits.note_training(passes, self.models.present)
            if not passes and self.attention.detail:
                self.splits.note_inputs(event.reach.inputs, self.models.present)
        if feed.passed_over and loss is not None and len(loss.terms) > 1:
            size, feed.passed_over = size + feed.passed_over, 0
        self.backwards, self._is_rewritten = self.backwards + 1, event.rewritten
        part = events.build(Part, (loss, size or rounds.discarded_size, passes, leaves, calls))
        is_first = not (rounds.parts or rounds.discarded) and rounds.closure_passes is None
        if is_first and leaves is None and not self.looks.closely:
            rounds.parts.append(part)  # The usual case, in which nothing below would do more.
            return
        rounds.add(part)
        if self.looks.closely:
            self._tell("backward_started", event, part)
        if rounds.parts and not (len(rounds.parts) + rounds.discarded) % _PASSES_AN_UPDATE:
            self.looks.count_update()

    def backward_ended(self, event: events.BackwardEnded) -> None:
        self.timesheet.seconds["backward"] += event.time - event.began
        self.timesheet.mark = event.time

    def _is_evaluating(self) -> bool:
        pass_ = self.feed.latest
        is_new = pass_ is not None and pass_.state in OPEN and pass_.state is not TRAINING
        return pass_ is not None and is_new and self.is_held_out(pass_)

    def _settle_parts(self, cleared: bool | None) -> None:
        """Earlier passes had no step. They add up, or were used by hand, or were thrown away."""
        rounds, feed = self.rounds, self.feed
        same_batch = bool(rounds.parts[0].size) and not (feed.fresh or feed.has_unused())
        is_gone = cleared or (cleared is None and same_batch)
        if rounds.is_done_by_hand(same_batch, bool(is_gone)):
            self._close_by_hand()
        elif is_gone and len(rounds.slots) < 2:
            rounds.discard(same_batch)
        elif not rounds.slots and len(rounds.parts) == _MOST_UNSTEPPED:
            self._close_all()

    def _claim(self, calls: Any) -> tuple[list[Pass], int]:
        """The passes that feed the training under way, and the size of a batch that is new."""
        feed, scored = self.feed, Counter(self._evaluations.passes_of(calls))
        for pass_, number in scored.items():
            if number >= pass_.batches or (number > 1 and pass_.state not in OPEN):
                pass_.join_batches()  # The loop has added their losses up.
        passes = feed.claim(list(scored))
        self.attention.evaluating, self.attention.samples = False, 0
        self.splits.note_training(passes, self.models.present)
        starts = bool(passes) and feed.starts_an_epoch(passes[0])
        if starts and feed.epoch is not None and feed.epoch.is_complete:
            self._end_epoch()
        # With no loader, losses with graphs may be this very pass's, or those of an attack.
        self._evaluations.take(
            lambda each: (
                each.pass_ is None and each.has_graph and (self.in_eval_mode or each.batches > 1)
            )
        )
        self._finish_evaluations()
        self.timesheet.settle()
        if starts:
            self._end_epoch()
            feed.epoch, feed.source = passes[0], passes[0].source
            self._tell("epoch_started", passes[0])
        for pass_ in passes:
            pass_.uses += 1
        return passes, passes[0].unused.popleft() if passes and passes[0].unused else 0

    # Steps

    def step_started(self, event: events.StepStarted) -> None:
        rounds = self.rounds
        slot = rounds.slots.get(event.optimizer.number)
        if rounds.turns and slot is not None and slot.update == rounds.closed:
            self._close()
        if self._set_aside is not None:
            self.in_eval_mode = None
            self.backward_started(self._set_aside)
        if slot is None:
            self._meet(event.optimizer)
        # With no backward pass, as with `torch.autograd.grad`, the step shows what is trained on.
        if not (rounds.parts or rounds.turns or event.has_closure) and self.feed.fresh:
            passes, size = self._claim(())
            rounds.add(Part(None, size, passes))
        rounds.closure_passes = 0 if event.has_closure else None
        self.timesheet.mark = event.time
        epoch = self.feed.epoch
        is_last = epoch is not None and epoch.batches in (epoch.start.length, self.feed.length)
        if not rounds.turns and (self.looks.closely or is_last or self.is_step_wanted):
            self.is_step_wanted = False
            self._tell("step_started", is_last)

    def _meet(self, optimizer: events.OptimizerInfo) -> None:
        replaced = self.rounds.meet(optimizer)
        self.looks.look()
        absent = self.rounds.closed - self.rounds.slots[optimizer.number].update
        if self.rounds.turns and self.rounds.closed and absent > 1:
            self._close()  # It begins a new phase, and takes no turn in this update.
        self._tell("optimizer_met", optimizer)
        is_alone = len(self.rounds.slots) == 1 or self.rounds.several
        if replaced and is_alone and self._is_rewritten:
            self.models.renew()  # As for a new fold, which has not seen the last one's data.
            passes = [each for part in self.rounds.parts for each in part.passes]
            self.splits.note_training(passes, self.models.present)

    def step_ended(self, event: events.StepEnded) -> None:
        rounds, sheet = self.rounds, self.timesheet
        slot = rounds.slots.get(event.optimizer.number)
        if slot is None or slot.update == rounds.closed:  # A step that was skipped never started.
            self.step_started(events.StepStarted(event.optimizer, event.time))
            slot = rounds.slots[event.optimizer.number]
        elif sheet.mark is not None and event.time > sheet.mark:
            sheet.seconds["optimizer"] += event.time - sheet.mark
        self.steps, sheet.mark = self.steps + (not event.skipped), event.time
        if self._early is not None or (update := rounds.usual_update(slot, event)) is None:
            rounds.step(slot, event.rates, event.skipped)
            if len(rounds.turns) >= len(rounds.slots):
                self._close()
            return
        loss, size, passes, _, _ = update.turns[0].parts[0]
        epoch, attention = self.feed.epoch, self.attention
        self._finish_usual(update)
        if epoch is None:
            is_routine = not passes
        else:
            is_routine = epoch.state is TRAINING and passes == [epoch] and size > 0
            is_routine = is_routine and not epoch.unused
        if is_routine and not attention.evaluating and self._ran is None:
            attention.pass_number = None if epoch is None else epoch.start.number
            attention.term = loss and loss.terms[0]._replace(predictions=None, targets=None)
            if bool(loss) == bool(attention.detail) and not self._evaluations.by_key:
                self._back_off()

    def repeated(self, event: events.Repeated) -> None:
        number, sheet = len(event.sizes), self.timesheet
        if self.attention.pass_number is not None:
            self.feed.note_used(event.sizes)
        for phase, seconds in zip(PHASES, event.seconds, strict=False):
            sheet.seconds[phase] += seconds
        self.backwards, self.steps = self.backwards + number, self.steps + number
        sheet.mark = event.time
        self._finish_usual(self.rounds.repeat(event))
        self._back_off()

    def _finish_usual(self, update: Update) -> None:
        self.global_step += update.length
        for callback in self._callbacks["updated"]:
            callback(update)
        self.looks.count_update(update.length)
        if self.feed.epoch is not None and self.feed.epoch.state is TRAINED:
            self._end_epoch_if_used_up()

    def _back_off(self) -> None:
        """Tells the probes how many more usual steps may be told as one."""
        patience, epoch = 0 if self.attention.closely else self.looks.left, self.feed.epoch
        for listener in self.listeners:
            patience = min(patience, listener.period - self.global_step % listener.period)
            patience = 0 if listener.period == 1 else patience
        for length in () if epoch is None else (epoch.start.length, self.feed.length):
            if epoch is not None and length is not None and length >= epoch.batches:
                patience = min(patience, length - epoch.batches - 1)  # The last is not usual.
        self.attention.patience = 0 if self.is_step_wanted else max(0, patience)

    def _close_by_hand(self) -> None:
        self.rounds.step_by_hand()
        self._close()

    def _close_all(self) -> None:
        """With no optimizer to wait for, each backward pass that is left is an update."""
        rounds = self.rounds
        if rounds.is_done_by_hand():
            self._close_by_hand()
        elif rounds.turns:
            self._close()
        if not rounds.slots and not rounds.has_stepped:
            for part in rounds.take_parts():
                rounds.add(part)
                self._close_by_hand()

    def _close(self) -> None:
        rounds = self.rounds
        turns = rounds.close()
        for slot, parts, _, _, _ in turns if self.looks.closely else ():
            # The graph may hide the weights, or there may be no backward pass.
            if (info := slot.optimizer) and not self.models.numbers_of(info.parameters):
                self.models.note_training(dict.fromkeys(info.parameters, info.reference))
                self.splits.note_training(parts[0].passes if parts else (), self.models.present)
        self.global_step += not all(turn.skipped for turn in turns)
        if rounds.closed == 1 and rounds.may_be_short(turns):
            self._held = turns
        else:
            update = rounds.describe(turns)
            if self._early is not None or self._held is not None:
                self._release_held()
            self._tell("updated", update)
        self.looks.count_update()
        if self.feed.epoch is not None and self.feed.epoch.state is TRAINED:
            self._end_epoch_if_used_up()

    def _release_held(self) -> None:
        held, self._held = self._held, None
        update = None if held is None else self.rounds.describe(held)
        early, self._early = self._early, None if self.rounds.closed else self._early
        for evaluation in early or () if self.rounds.closed else ():
            self._publish(evaluation)
        if update is not None:
            self._tell("updated", update)

    def is_between_updates(self) -> bool:
        """Whether every update so far has been told. It tells one that was made by hand."""
        if self.rounds.is_done_by_hand(same_batch=not self.feed.fresh):
            self._close_by_hand()
        return not self.rounds.turns and self._held is None

    def flush(self) -> None:
        """Tells all that was waiting for the loop's next move."""
        self._close_all()
        self._release_held()
        self._finish_evaluations()
        self.timesheet.settle()
        if self.feed.is_epoch_whole():
            self._end_epoch()
