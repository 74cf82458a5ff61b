"""`Health`: the rules, as an observer."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..observers.observer import Observer
from ..probes.stream import Deliberate
from ..registry import suggestion
from .examination import Examination
from .findings import Finding, Unhealthy, warn_at_user_line
from .rule import HOOKS, Rule
from .rules import RULES

CODES = tuple(dict.fromkeys(rule.code for rule in RULES))
_RANKS_MEET = 20  # Every so many updates.


def _pass_on(reference: weakref.ref[Health], method: str, *args: Any) -> None:
    if (health := reference()) is not None:
        try:
            getattr(health, method)(*args)
        except Exception as error:  # From `strict`, or a filter that makes warnings errors.
            raise Deliberate(error) from None


def _checked(rules: Any) -> tuple[Rule | type[Rule], ...]:
    if not isinstance(rules, Iterable) or isinstance(rules, str):
        raise TypeError(f"Health: rules is a list of rules, not {rules!r}.")
    for rule in (rules := tuple(rules)):
        kind = rule if isinstance(rule, type) else type(rule)
        if not issubclass(kind, Rule):
            raise TypeError(f"Health: a rule is a subclass of oo.extend.Rule, and {rule!r} is not.")
        if not isinstance(code := getattr(rule, "code", None), str) or not code:
            raise TypeError(f'Health: {kind.__name__} needs a code, as in code = "rate-too-high".')
        if all(getattr(kind, name) is getattr(Rule, name) for name in HOOKS):
            raise TypeError(f"Health: {kind.__name__} has none of the hooks {', '.join(HOOKS)}.")
    return tuple(rules)


class Health(Observer, every={"epoch": 1}, keep_defaults=True, same_on_ranks=("ignore",)):
    """Finds the mistakes that let a loop run and learn the wrong thing.

    It watches what the loop asks of torch, so it needs neither the model nor `record`. Each
    finding comes once, as a warning that starts with its code, and is kept in `findings`.

    Args:
        ignore: The codes of findings not to look for.
        strict: If true, a finding raises a `RuntimeError`.
        rules: Rules of your own, beside the built-in ones: subclasses of `extend.Rule`, or
            instances of them.

    Example:
        oo.ObserverList(oo.Loss(), oo.Health(ignore=["data-bound"]))
    """

    # After a Validation, whose last pass it checks; before the Logger and the Checkpointer.
    priority = -50

    def __init__(
        self,
        *,
        ignore: Iterable[str] = (),
        strict: bool = False,
        rules: Iterable[Rule | type[Rule]] = (),
    ) -> None:
        super().__init__()
        if not isinstance(ignore, Iterable):
            raise TypeError(f"Health: ignore is a list of codes, not {ignore!r}.")
        if not isinstance(strict, bool):
            raise TypeError(f"Health: strict must be True or False, not {strict!r}.")
        self.rules = _checked(rules)
        self.ignore = (ignore,) if isinstance(ignore, str) else tuple(sorted(ignore, key=str))
        codes = (*CODES, *(rule.code for rule in self.rules))
        for code in self.ignore:
            if code not in codes:
                raise ValueError(f"Health has no finding {code!r}. {suggestion(code, codes)}")
        self.strict = strict
        self.state.findings = ()
        self._examination: Examination | None = None
        #: The `identity` of the run that is examined, and what was found before it began.
        self._run: object = None
        self._early: list[tuple[str, str, int]] = []

    @property
    def findings(self) -> list[Finding]:
        """What was found in this run, each with `code`, `message` and `global_step`."""
        return [Finding(*fields) for fields in self.state.findings]

    def watch(self, timer: Callable[[], float] = time.perf_counter) -> None:
        """Watches the calling thread from now on, even if the list's run has yet to begin.

        Call it before the model is built and loaded, to have that checked too.

        Args:
            timer: Gives the time in seconds.
        """
        if self._examination is None:
            rules = [rule() if isinstance(rule, type) else rule for rule in (*RULES, *self.rules)]
            own, self._run = weakref.ref(self), None
            record, complain = partial(_pass_on, own, "_note"), partial(_pass_on, own, "tell")
            self._examination = Examination(rules, record, complain)
            self._examination.leave_out(self.ignore)
            weakref.finalize(self, _disconnect, weakref.ref(self._examination))
        self._examination.connect(timer)

    def unwatch(self) -> None:
        """Takes the probes out, until `watch` or the list's loop puts them back."""
        if self._examination is not None:
            self._examination.disconnect()

    def tell(self, text: str) -> None:
        """Warns of a finding, or of a rule that has failed. A subclass may send it elsewhere.

        Args:
            text: What the user is to read.
        """
        warn_at_user_line(text)

    def _note(self, code: str, message: str, step: int) -> None:
        if self._run is None:
            return self._early.append((code, message, step))
        self.state.findings = (*self.state.findings, (code, message, step))
        self._post()
        if self.strict:
            raise Unhealthy(f"{code}: {message}")
        if self.observers.ranks.rank == 0:
            self.tell(f"{code}: {message}")

    def _post(self) -> None:
        self.observers.annotate(findings=[dict(finding) for finding in self.findings])

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        self.state.findings = ()

    def on_enter_loop(self, task: Any) -> None:
        observers = self.observers
        is_early = self._examination is not None and self._run is None
        if not is_early and self._run is not observers.run.identity:
            self.unwatch()
            self._examination = None
        if not is_early:
            self.watch(observers.clock.timer)
        if (examination := self._examination) is not None and self._run is None:
            self._run = observers.run.identity
            facts, known = examination.facts, {finding.code for finding in self.findings}
            facts.step, facts.ranks = observers.clock.global_step + 1, observers.ranks.size
            facts.clock, facts.run, facts.is_resumed = (
                observers.clock,
                observers.run,
                facts.step > 1,
            )
            if facts.ranks > 1:  # Only ranks need the end of a batch, to meet there.
                self.every(batch=1)
            examination.leave_out(known)
            self._post()
            while self._early:
                if (fields := self._early.pop(0))[0] not in known:
                    self._note(*fields)

    def on_leave_loop(self, task: Any) -> None:
        if self._run is not None:
            self.unwatch()

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if (examination := self._examination) is None or examination.facts.ranks == 1:
            return
        facts: Any = examination.facts
        if not facts.clock.global_step % _RANKS_MEET and not facts.run.accumulating:
            examination.connection.call(examination.meet_ranks, self.observers)

    def on_values_merged(self, task: Any) -> None:
        if self._examination is not None and self._examination.facts.unread:
            self._examination.connection.call(self._examination.facts.read_device)

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        if (examination := self._examination) is not None:
            examination.connection.call(examination.epoch_ended, "list")
            self.on_values_merged(task)
            self._share(examination, "Health's findings of an epoch")

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        if (examination := self._examination) is not None:
            examination.connection.call(examination.end_run)
            if self.observers.run.shared:
                examination.connection.call(examination.meet_ranks, self.observers, True)
            self._share(examination, "Health's last findings")

    def _share(self, examination: Examination, point: str) -> None:
        """The first rank speaks and writes for all, so it takes over what the others found."""
        if not self.observers.run.shared:
            return
        for rank, findings in enumerate(self.observers.ranks.gather(point, self.state.findings)):
            for code, message, step in findings:
                if code not in examination.facts.found:
                    examination.leave_out([code])
                    self._note(code, f"On rank {rank}: {message}", step)


def _disconnect(reference: weakref.ref[Examination]) -> None:
    if (examination := reference()) is not None:
        examination.disconnect()
