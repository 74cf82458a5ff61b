"""Which evaluation a call of a loss belongs to, if any, and when that evaluation is over."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from ..probes.events import LossCall, LossCalled
from .evaluations import Evaluation
from .passes import EXHAUSTED, OPEN, TRAINS, Pass, Sign

_MOST_OPEN = 32


class OpenEvaluations:
    def __init__(self) -> None:
        #: By their pass, or else by their site.
        self.by_key: dict[object, Evaluation] = {}
        #: The loops that were under way at the latest backward pass that was looked at.
        self.training_loops: frozenset[Hashable] = frozenset()
        self._with_graph: dict[int, Pass] = {}  # By the numbers of calls.
        self._latest: tuple[object, Evaluation | None] = (None, None)  # An input, and whose it is.
        #: By their sites: the passes that were evaluated there, and the step when that first was.
        #: None stands for batches that came from no loader.
        self._sites: dict[Hashable, dict[Pass | None, int]] = {}
        self._shows_targets: set[Hashable] = set()

    def add_to_pass(self, pass_: Pass, event: LossCalled, step: int) -> Evaluation | None:
        """`pass_` gave the latest batch. None if the call is not of that batch."""
        evaluation, call = self.by_key.get(pass_), event.call
        if pass_.state not in OPEN and not _is_owed(pass_, evaluation, call):
            return None
        if evaluation is None:
            evaluation = self._continued_by(pass_) or Evaluation(pass_, event.place, step)
            self.by_key[pass_], pass_.was_evaluated = evaluation, True
        if evaluation.batches < 2:
            self._note_site(event, pass_, step)
        is_new = evaluation.fetched < pass_.batches
        if is_new or (pass_.state not in OPEN and not evaluation.has_room_for(call.name)):
            evaluation.start_batch(pass_.last_size)
        evaluation.fetched = pass_.batches
        evaluation.add(event)
        if event.has_graph:
            self._with_graph[call.number] = pass_
        else:
            pass_.note(Sign.NO_GRADIENTS)
        return evaluation

    def _continued_by(self, pass_: Pass) -> Evaluation | None:
        """A loop may take a few batches at a time from a loader that it starts again and again."""
        for earlier, evaluation in self.by_key.items():
            if isinstance(earlier, Pass) and evaluation.goes_on and earlier.source == pass_.source:
                evaluation.pass_, evaluation.fetched = pass_, 0
                return self.by_key.pop(earlier)
        return None

    def _note_site(self, event: LossCalled, pass_: Pass | None, step: int) -> None:
        if (site := event.place and event.place.site) not in self._sites:
            if len(self._sites) == _MOST_OPEN:
                return
            self._sites[site] = {}
        known = self._sites[site]
        for each in [each for each in known if each and not each.is_kept()]:
            known.setdefault(None, known.pop(each))
        known.setdefault(pass_, step)
        if pass_ is not None and id(event.target) in pass_.kept:
            self._shows_targets.add(site)

    def add_to_replay(self, event: LossCalled, step: int) -> Evaluation | None:
        """`itertools.cycle` gives a pass's batches again, and no loader sees that. They are known
        by their targets; or if those get copied, by a site that has had no other data.
        """
        sites = self._sites.get(site := event.place and event.place.site, {})
        kept = [each for each in sites if each and each.state in EXHAUSTED and each.is_kept()]
        if site in self._shows_targets:
            kept = [each for each in kept if id(event.target) in each.kept]
        elif len(sites) > 1 or step in sites.values():
            kept = []
        if not kept:
            return None
        evaluation = self.by_key.get(pass_ := kept[0]) or Evaluation(pass_, event.place, step)
        self.by_key[pass_] = evaluation
        if evaluation.place is not None and evaluation.place.site == site:
            _, size = pass_.kept.get(id(event.target), (0, min(event.call.rows, pass_.batch_size)))
            evaluation.start_batch(size)
        evaluation.add(event)
        return evaluation

    def add_to_site(self, event: LossCalled, step: int, batch_size: int) -> Evaluation | None:
        """`batch_size` is that of the batch which training is at, if it is at one of a loader's."""
        place, (latest_input, evaluation) = event.place, self._latest
        if evaluation is None or event.input is None or event.input is not latest_input:
            if (evaluation := self.by_key.get(site := place and place.site)) is None:
                # The loop takes more losses of its training batch, to print them or for an attack.
                is_aside = event.call.rows == batch_size and (
                    event.has_graph or not self._loops_of(event)
                )
                if is_aside or len(self.by_key) > _MOST_OPEN:
                    return None
                evaluation = self.by_key[site] = Evaluation(None, place, step)
                if site in self._sites or len(self._sites) < _MOST_OPEN // 2:
                    self._note_site(event, None, step)
            evaluation.start_batch()
        evaluation.add(event)
        self._latest = event.input, evaluation
        return evaluation

    def _loops_of(self, thing: LossCalled | Evaluation) -> int:
        return 0 if thing.place is None else len(thing.place.loops - self.training_loops)

    def may_mix_splits(self, evaluation: Evaluation) -> bool:
        """With no loader, only one loop over batches of one size is surely over one split."""
        if evaluation.pass_ is not None or evaluation.batches == 1:
            return False
        first, second, *others = evaluation.rows
        may_be_three = evaluation.batches == 3 and others == [first]
        return not others or first != second or may_be_three or self._loops_of(evaluation) > 1

    def passes_of(self, calls: Iterable[LossCall | None]) -> list[Pass]:
        """Those that gave the batches of these calls, once for each call."""
        known = self._with_graph
        return [known[call.number] for call in calls if call and call.number in known]

    def take(self, is_over: Callable[[Evaluation], bool] | None = None) -> list[Evaluation]:
        """All of them, or those that are over. One whose pass has trained was none."""
        keys = [key for key, each in self.by_key.items() if is_over is None or is_over(each)]
        taken, self._latest = [self.by_key.pop(key) for key in keys], (None, None)
        if is_over is None:
            self._with_graph = {}
        return [each for each in taken if each.pass_ is None or each.pass_.state not in TRAINS]


def _is_owed(pass_: Pass, evaluation: Evaluation | None, call: LossCall) -> bool:
    """After a loader's end, a loop may still have a batch, or all its outputs joined."""
    if pass_.state not in EXHAUSTED:
        return False
    if evaluation is None:
        return pass_.batches == 1 or call.rows == pass_.samples
    has_a_batch = evaluation.batches == pass_.batches - 1
    return evaluation.lags and (has_a_batch or evaluation.has_room_for(call.name))
