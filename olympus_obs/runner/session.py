"""The list that `olympus-obs run` keeps for a script, and what it says at the end."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..health.findings import Finding, Unhealthy
from ..health.observer import Health
from ..listening import listen
from ..metrics.accuracy import Accuracy
from ..metrics.gradients import Gradients
from ..metrics.loss import Loss
from ..metrics.memory import Memory
from ..metrics.scalars import Scalars
from ..metrics.speed import Speed
from ..models import is_sharded
from ..observers.observer import Observer
from ..observers.observer_list import ObserverList
from ..probes import private
from ..probes.census import Census, parameters_of
from ..probes.events import BackwardStarted, Detail, Number, Rate
from ..probes.optimizers import settings_of
from ..probes.patching import MISSING
from ..probes.subscribing import in_every_thread
from ..runs.folder import audit_hook
from ..script.evaluations import Evaluation
from ..script.listener import Listener
from ..script.passes import EVALUATING
from ..script.updates import Part, Update
from ..writers.logger import Logger
from .backlog import Backlog, Locator, RowPosition
from .driver import INTERVAL, Driver, detail_for
from .messages import remark
from .options import LaunchedRank

# If the ranks do not all train alike, they give up on each other after this long, and go on.
_PATIENCE = timedelta(minutes=2)
_MOST_WAITING, _MOST_OPTIMIZERS = 10_000, 20

private.never_compile(audit_hook)


class _SaidHealth(Health):
    """A script's own filters would hide a warning, or turn it into an error."""

    def tell(self, text: str) -> None:
        remark(text)


class _ScriptValues(Observer):
    """The latest learning rates, and which way is better for the script's evaluations."""

    def __init__(self) -> None:
        super().__init__()
        self.rates: dict[str, Number] = {}
        self.evaluated: dict[str, str] = {}

    def value(self) -> dict[str, Any]:
        return {name: float(rate) for name, rate in self.rates.items()}

    def modes(self) -> dict[str, str]:
        return self.evaluated


class _Scout(Listener):
    """It waits in a thread of the script's for training to begin there."""

    def __init__(self, session: Session) -> None:
        self._session, self.detail = session, session.detail
        self.connection = listen(self)

    def backward_started(self, event: BackwardStarted, part: Part) -> None:
        self._session.follow_this_thread()
        self.connection.remove(self)


class Session(Driver):
    """The list is built at the first sign of training. Only then are the script's arguments and
    its process group there, and a script that never trains leaves no folder.

    `observers` gives those of a configuration.
    """

    def __init__(
        self,
        folder: Path,
        parameters: Callable[[], dict[str, Any]],
        observers: Callable[[], list[Observer]] | None,
        health: bool,
        ranks: LaunchedRank,
        backlog: Backlog,
    ) -> None:
        super().__init__()
        self.detail = Detail.LABELS if observers is None else Detail.SCORES
        self._parameters, self._configured = parameters, observers
        self._health, self._ranks = _SaidHealth() if health else None, ranks
        self._has_log, self._backlog = True, backlog
        self._logger = Logger(folder, INTERVAL, by_epoch=False)
        self._values, self._gradients = _ScriptValues(), Gradients(weights=False)
        self._gradients.every(global_step=INTERVAL)
        self.has_begun = False
        self._names: set[str] = set()  # Of the losses so far, and "accuracy".
        self._notes: list[str] = []
        self._optimizers: set[int] = set()  # The numbers of those that have stepped.
        self._settings: dict[str, dict[str, Any]] = {}
        self._waiting: deque[Callable[[], object]] = deque()
        #: It logs what an evaluation's bar drew last, once no later drawing can replace that.
        self.after_evaluation: Callable[[], object] | None = None
        self._thread = threading.current_thread()
        self._undo = ExitStack()
        self.connect(time.perf_counter)
        if self._health is not None:  # A load or a batch may come before the list does.
            self._health.watch()
            self._undo.callback(self._health.unwatch)
        self._undo.enter_context(in_every_thread(self._scout))

    # Threads

    def _scout(self) -> None:
        is_free = not self.has_begun or not self._thread.is_alive()
        if is_free and threading.current_thread() is not self._thread:
            scout = _Scout(self)
            self._undo.callback(scout.connection.remove, scout)

    def follow_this_thread(self) -> None:
        """It has begun to train. Of threads that do so at once, the values are the first one's."""
        if self.has_begun and self._thread.is_alive():
            self._notes.append("values cover only the first of the threads that trained.")
            return
        if self.has_begun:
            self.connection.call(self.interpreter.flush)
        self.disconnect()
        self._thread, earlier = threading.current_thread(), self.interpreter
        self.connect(time.perf_counter)
        if self.has_begun:  # The run goes on, as when each fold has a thread.
            self.interpreter.global_step = earlier.global_step
            self.interpreter.timesheet.seconds = earlier.timesheet.seconds
            self._waited = earlier.timesheet.seconds["data"]
            for each in self.obs:
                if isinstance(each, Gradients):
                    each.on_enter_loop(self.obs.task)
        if self._health is not None and (not self.has_begun or self._health in self.obs):
            self._health.watch()
        self._begin_if_alone()

    # The list

    def begin(self) -> None:
        """Builds the list and starts its run, unless that is done. All ranks have to call it."""
        if self.has_begun:
            return
        self.has_begun = True
        given = [] if self._configured is None else self._configured()
        self.detail, self._is_configured = max(Detail.LABELS, detail_for(given)), bool(given)
        self.connection.set_listeners(self.connection.listeners)
        witness = self.connection.stream.witness
        census = Census() if witness is None else witness.census
        group = self._group(census)
        shard = "shard_" * (group is False and _world_size() > 1)
        self._scalars = Scalars(name=shard[:-1])
        own: list[Any] = [Loss(name=f"{shard}loss"), Accuracy(name=f"{shard}accuracy")]
        own += [self._scalars, Speed(), Memory(), self._values, self._logger, self._health]
        own += [None if self._is_sharded(census) else self._gradients]
        names = {name for each in given for name in each.modes()}
        observers = [
            each for each in own if each is not None and not _is_replaced(each, given, names)
        ]
        observers += [each for each in given if self._health or type(each) is not Health]
        if self._health is not None and self._health not in observers:
            self._health.unwatch()
        is_first = not (
            dist.get_rank() if _world_size() > 1 else self._ranks.are_spawned and self._ranks.rank
        )
        if not self._has_log or (group is False and not is_first):
            observers = [each for each in observers if not isinstance(each, Logger)]
        if group is False and not given:  # It rests until there is a loss under another name.
            self._scalars.every(batch=0)
            # Nothing can tell that this list is behind, as long as each row is written on time.
            self.period, self._gradients.waits = INTERVAL, True
        self.start(ObserverList(*observers, distributed=group, parameters=self._parameters()))
        self.send_waiting()

    def _begin_if_alone(self) -> None:
        if _world_size() == 1:
            self.begin()

    def _is_sharded(self, census: Census) -> bool:
        """The norm of such a model's gradients would need messages on the script's own group."""
        parameters = (each for owner in census.optimizers() for each in parameters_of(owner))
        is_staged = _world_size() > 1 and "torch.distributed.pipelining" in sys.modules
        is_whole = all(map(private.is_local, parameters)) and not is_staged
        if is_whole and not any(map(is_sharded, census.modules())):
            return False
        self._notes.append("gave no gradient_norm, since the model is sharded.")
        return True

    def _group(self, census: Census) -> Any:
        """A group of our own, so that no message of ours is taken for one of the script's."""
        if _world_size() == 1:
            return False
        if self.has_unobserved_ranks():
            self._notes.append(
                "values are rank 0's alone. To cover all ranks, start them with "
                "torchrun -m olympus_obs run."
            )
            return False
        if any(map(private.allows_uneven_ranks, census.modules())):
            self._notes.append("Under Join, ranks cannot wait for each other: values are rank 0's.")
            return False
        return dist.new_group(backend="gloo", timeout=_PATIENCE)

    def has_unobserved_ranks(self) -> bool:
        """Those that a script starts as Lightning does run without us, and would never answer."""
        return _world_size() not in (1, self._ranks.launched) and not self._ranks.are_spawned

    def leave_the_log(self) -> None:
        """To a Logger of the script's own. A list that has not begun still looks for mistakes."""
        self._has_log = False
        self._backlog.release()
        if self.has_begun:
            self.close(None)

    def is_for_the_script(self, error: Exception) -> bool:
        return isinstance(error, Unhealthy | FloatingPointError)  # The latter is a NaNGuard's.

    def failed(self, error: Exception) -> None:
        remark(f"the script goes on unobserved, after {type(error).__name__}: {error}")

    @property
    def findings(self) -> list[Finding]:
        observers = self.obs if hasattr(self, "obs") else ()
        return [found for each in observers if isinstance(each, Health) for found in each.findings]

    def is_logging(self) -> bool:
        return self._has_log and hasattr(self, "obs") and self.is_connected

    def is_evaluating(self) -> bool:
        """Whether the calling thread is in an evaluation's loop over a loader."""
        pass_ = self.interpreter.feed.latest
        return pass_ is not None and pass_.state is EVALUATING and not torch.is_grad_enabled()

    def soon(self, action: Callable[[], object]) -> None:
        """It waits for the list's thread, and for the end of an update under way."""
        self._waiting.append(action)
        if threading.current_thread() is self._thread and not self.connection.stream.busy:
            self.connection.poll()
            self.connection.call(self._send_between_updates)

    def catch_up(self) -> None:
        """For a signal handler: the list hears of the steps that were only noted."""
        stream = self.connection.stream
        if threading.current_thread() is self._thread and stream.routine and not stream.busy:
            self.connection.poll()
        self.send_waiting()

    def _send_between_updates(self) -> None:
        if self.interpreter.is_between_updates() or len(self._waiting) > _MOST_WAITING:
            self.send_waiting()

    def locator(self) -> Locator | None:
        """For output of the calling thread that is to wait in the backlog."""
        is_here = self.is_logging() and threading.current_thread() is self._thread
        return self._settled_position if is_here else None

    def _settled_position(self) -> RowPosition | None:
        stream, clock = self.connection.stream, self._clock
        if stream.busy or stream.queued or stream.unstepped:
            return None
        if self.after_evaluation or (
            self.interpreter.attention.evaluating and self.is_evaluating()
        ):
            return None
        held = 0 if stream.routine is None else len(stream.routine.sizes)
        is_settled = held or self.interpreter.is_between_updates()
        return (
            (clock.global_step + held, clock.current_epoch, clock.seconds) if is_settled else None
        )

    def send_waiting(self) -> None:
        self._log_last_drawn()
        self._backlog.release()
        while self._waiting:
            self._waiting.popleft()()

    def _log_last_drawn(self) -> None:
        action, self.after_evaluation = self.after_evaluation, None
        if action is not None:
            action()

    # What the interpreter tells

    def backward_started(self, event: BackwardStarted, part: Part) -> None:
        self._begin_if_alone()

    def step_started(self, ends_epoch: bool) -> None:
        if not self.has_begun:
            self.begin()
        if ends_epoch:
            self._gradients.measure_update()
        super().step_started(ends_epoch)

    def updated(self, update: Update) -> None:
        if not self.has_begun:
            self.begin()
        if self.after_evaluation:
            self._log_last_drawn()
        if not self._names.issuperset(update.losses) and update.losses.keys() != {"loss"}:
            self._scalars.every(batch=1)
        self._names.update(update.losses, ["accuracy"] if update.classified else ())
        self._values.rates.update(update.rates)
        for turn in update.turns if len(self._optimizers) < _MOST_OPTIMIZERS else ():
            if (info := turn.slot.optimizer) and info.number not in self._optimizers:
                self._optimizers.add(info.number)
                self._note_settings(info.reference and info.reference(), turn.rates)
        if not self._is_configured:  # `Scalars` would sum them up, only to leave them out.
            update.rates.clear()
            if self._has_log and not (self._clock.global_step + update.length) % INTERVAL:
                self._backlog.end_interval(self._clock.seconds, self._settled_position)
        super().updated(update)
        if self._waiting:
            self.send_waiting()

    def _note_settings(self, optimizer: Any, rates: tuple[Rate, ...]) -> None:
        """They may be written inside a call, where they are no parameters."""
        if optimizer is not None and self.obs.run.running:
            settings, name = settings_of(optimizer, rates), type(optimizer).__name__
            alike = [old for key, old in self._settings.items() if key.split(" ")[0] == name]
            if settings not in alike:
                self._settings[f"{name} {len(alike) + 1}" if alike else name] = settings
                self.obs.annotate(optimizers=dict(self._settings))

    def epoch_ended(self) -> None:
        if hasattr(self, "obs"):
            self._backlog.release()
            super().epoch_ended()

    def evaluated(self, evaluation: Evaluation) -> None:
        self.begin()
        super().evaluated(evaluation)

    def publish_evaluation(self, name: str, values: dict[str, float]) -> None:
        modes = {f"{name}_{key}": "max" if key == "accuracy" else "min" for key in values}
        self._values.evaluated.update(modes)
        self._log_last_drawn()
        self._backlog.release()
        super().publish_evaluation(name, values)

    # The end

    def before_the_end(self) -> None:
        self.send_waiting()
        self._logger.ignore_last = False  # The last few updates get a row of their own.

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):
            error = RuntimeError(error.code) if error.code else None
        try:
            if hasattr(self, "obs"):
                self._close_list(error)
        except Exception as failure:
            self.failed(failure)
        finally:
            self.disconnect()
            self._undo.close()
            self.send_waiting()

    def _close_list(self, error: BaseException | None) -> None:
        obs = self.obs
        if self.is_connected:
            self.connection.poll()
            # After an error, the other ranks may never come to a row.
            if error is None or not obs.run.shared:
                self.connection.call(self.finish if error is None else self.interpreter.flush)
        if obs.run.running:
            error = error or RuntimeError("Observing had stopped.")
            self.before_the_end()
            obs.__exit__(type(error), error, None)
            self.note_time()

    def notes(self) -> list[str]:
        """What the run lacks, and why."""
        notes, names, interpreter = list(dict.fromkeys(self._notes)), self._names, self.interpreter
        if any(name.startswith("backward_loss") for name in names):
            notes.append(
                "backward_loss is the sum of what was sent backward for an update. How its parts "
                "were divided could not be told, so it may be a multiple of the loss."
            )
        if interpreter.blends:
            notes.append(
                "left out evaluations that use no DataLoader, where it could not be told whether "
                "all their batches are of one split."
            )
        is_evaluated = self._values.evaluated or interpreter.blends
        missing = {
            "loss (no backward pass from one number)": not any("loss" in name for name in names),
            "accuracy (it takes one unmasked cross-entropy on class numbers)": "accuracy"
            not in names,
            "optimizer step": not interpreter.rounds.slots,
            "epochs (no pass over a DataLoader feeds training)": interpreter.feed.source is None,
            "evaluation (an unmasked loss of torch's, in eval mode or no_grad)": not is_evaluated,
        }
        notes += [f"saw no {what}." for what, is_missing in missing.items() if is_missing]
        if MISSING:
            notes.append(f"this version of torch hides {', '.join(sorted(MISSING))}.")
        return notes


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _is_replaced(own: Observer, given: list[Observer], names: set[str]) -> bool:
    """A configured metric replaces ours if it gives the same value, and any other by its type."""
    if isinstance(own, Loss | Accuracy):
        return not names.isdisjoint(own.modes())
    return isinstance(own, tuple(map(type, given)))
