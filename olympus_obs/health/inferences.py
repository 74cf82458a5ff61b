"""Telling the forward passes that train from those that do not."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from weakref import ref

from torch import Tensor

from ..probes import private
from ..probes.calls import ModelCall, first_tensor
from ..probes.datasets import row_hashes
from ..probes.events import BatchFetched, PassEnded, PassStarted
from ..probes.graph import notes_in
from ..probes.outlines import CompiledModels
from ..probes.showing import is_shown
from ..script.passes import EVALUATED, EVALUATING, OPEN, TRAINS, Feed, Pass
from .facts import Facts
from .records import ForwardPass, Inference, Inputs, LoadedBatch
from .tensors import is_readable

#: So many rows and forward passes of an inference are looked at.
MOST_ROWS, _MOST_FORWARDS = 2048, 64
_MOST_OPEN = 16
# A model's first few rounds of inference are looked at, and after that one in so many.
_ROUNDS = 8
_NOTE = "olympus_obs: inference"
_PARAMETERS = attrgetter("_parameters")


def _hashes_of(tensor: Tensor) -> tuple[int, ...]:
    return row_hashes(tensor if tensor.shape[0] <= MOST_ROWS else tensor[:MOST_ROWS])


class Inferences:
    """Those since the last backward pass, which together are a round."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._open: dict[Pass | None, Inference] = {}
        self._rows: dict[Inference, int] = {}
        #: What the graphs of each are marked with, to know them if they are sent backward.
        self._marks: dict[Inference, object] = {}
        self._unclaimed: list[tuple[Inputs, Inference | None]] = []
        self._batch: LoadedBatch | None = None
        #: The tensor whose rows that batch has the hashes of, and its version then.
        self._hashed: tuple[Callable[[], Tensor | None], int] = type(None), 0
        self._stand_in: Inputs | None = None
        self._shown, self._compiled = Feed(), CompiledModels()
        self._sources: set[object] = set()
        self.latest: Inference | None = None
        self.rounds = 0

    @property
    def is_due(self) -> bool:
        return self.rounds < _ROUNDS or not self.rounds % _ROUNDS

    def note_shown(self, event: PassStarted | BatchFetched | PassEnded) -> None:
        """An observer's own pass, of which the interpreter knows nothing."""
        if isinstance(event, PassStarted):
            self._shown.start_pass(event)
        elif isinstance(event, PassEnded):
            self.note_unseen_call()
            self._shown.end_pass(event)
            self._shown.latest = self.latest = None
        elif (pass_ := self._shown.note_batch(event)) is not None:
            self.note_batch(event, pass_)

    def note_batch(self, event: BatchFetched, pass_: Pass) -> LoadedBatch | None:
        self.note_unseen_call()
        self._batch = None
        if pass_.state not in TRAINS:
            if pass_.source not in self._sources and len(self._sources) < _MOST_OPEN**2:
                self._sources.add(pass_.source)
                self.rounds = 0
            if pass_.samples - event.size >= MOST_ROWS or pass_.batches > _MOST_FORWARDS:
                return None
        found = [reference() for reference in event.tensors]
        tensors = [t for t in found if t is not None and t.shape[0] == event.size]
        rows = labels = ()  # type: tuple[int, ...]
        if tensors:
            largest, smallest = max(tensors, key=Tensor.numel), min(tensors, key=Tensor.numel)
            rows = _hashes_of(largest)
            if not largest.is_inference():
                self._hashed = ref(largest), largest._version
            # Two of one size are two views of a sample, or a noisy one and its target.
            sizes = list(map(Tensor.numel, tensors))
            if pass_.state not in TRAINS and sizes[1:] and sizes.count(max(sizes)) == 1:
                labels = _hashes_of(smallest)
        self._batch = LoadedBatch(pass_, pass_.batches - 1, event.indices, rows, labels)
        if rows and private.has_compiled():
            self._stand_in = Inputs(tuple(largest.shape), rows, self._batch)
        return self._batch

    def note_unseen_call(self) -> None:
        """In a compiled program, a loader's batch stands for the input of a call that was hidden.

        It is known to have been used once a loss is taken, or the next batch comes.
        """
        inputs, self._stand_in = self._stand_in, None
        if inputs is None or inputs.batch is None or not self._facts.trained:
            return
        inference, pass_ = None, inputs.batch.pass_
        if pass_.state in (EVALUATING, EVALUATED) and (inference := self._inference_of(pass_)):
            inference.inputs.append(inputs)
        elif len(self._unclaimed) < _MOST_FORWARDS:
            self._unclaimed.append((inputs, None))
        self.latest = inference

    def _inference_of(self, pass_: Pass | None) -> Inference | None:
        facts, inference = self._facts, self._open.get(pass_)
        if inference is None and len(self._open) < _MOST_OPEN:
            inference = self._open[pass_] = Inference(pass_, facts.step, facts.line())
            inference.by_observer = is_shown()
            inference.has_loss = inference.by_observer and pass_ is not None
            if pass_ is None:
                inference.gap, facts.inferred_at = facts.step - facts.inferred_at, facts.step
        return inference

    def note_call(self, call: ModelCall) -> ForwardPass | None:
        """None for one of an inference that has been seen enough of."""
        if call.is_compiled and not self._compiled.fill_in(call):
            return None
        self._stand_in, pass_ = None, self._shown.latest or self._facts.interpreter.feed.latest
        given, output = first_tensor((call.args, call.kwargs)), first_tensor(call.output)
        has_graph = output is not None and output.requires_grad
        pass_ = pass_ if pass_ is not None and pass_.state in OPEN else None
        apart = None if pass_ is None or pass_.state in TRAINS else pass_
        inference = None
        if (apart or not has_graph or not call.model.training) and self._is_trained(call):
            if (inference := self._inference_of(apart)) is None:
                return None
            if output is not None and (node := output.grad_fn) is not None:
                inference.has_graph = True
                node.metadata[_NOTE] = self._marks.setdefault(inference, object())  # type: ignore[index]
            is_enough = self._rows.get(inference, 0) >= MOST_ROWS or not (self.is_due or has_graph)
            inference.is_cut_short |= is_enough or len(inference.inputs) == _MOST_FORWARDS
        self.latest = inference
        if inference is not None and inference.is_cut_short:
            return None
        inputs = None
        if given is not None and given.ndim and given.grad_fn is None and is_readable(given):
            inputs = self._inputs_of(given, pass_)
            if inference is not None:
                inference.inputs.append(inputs)
                self._rows[inference] = self._rows.get(inference, 0) + len(given)
            if has_graph and len(self._unclaimed) < _MOST_FORWARDS:
                self._unclaimed.append((inputs, inference))
        return ForwardPass(call, given, output, inputs, inference)

    def _inputs_of(self, given: Tensor, pass_: Pass | None) -> Inputs:
        batch = self._batch if self._batch and self._batch.pass_ is pass_ else None
        is_as_loaded = batch and self._hashed[0]() is given and self._hashed[1] == given._version
        rows = (() if is_as_loaded else _hashes_of(given)) or (batch.rows if batch else ())
        is_head = not given.storage_offset() and given.nbytes < given.untyped_storage().nbytes()
        return Inputs(tuple(given.shape), rows, batch, is_head)

    def _is_trained(self, call: ModelCall) -> bool:
        weights = chain.from_iterable(map(dict.values, map(_PARAMETERS, call.layers)))
        return self._facts.is_trained(weights)

    def end_round(self, roots: list[Tensor]) -> tuple[list[Inference], list[Inputs]]:
        """The inferences, and the inputs of the forward passes that turn out to train.

        `roots` are about to be sent backward, if any are.
        """
        self.note_unseen_call()
        found = [e for e in self._open.values() if e.pass_ is None or e.pass_.state not in TRAINS]
        if found and any(each.has_graph for each in found):
            used = notes_in(roots, _NOTE)
            # With no backward pass to tell, eval mode says nothing of a model that trains in it.
            is_unclear = not roots and self._facts.interpreter.in_eval_mode is not False
            found = [
                e
                for e in found
                if self._marks.get(e) not in used and not (is_unclear and e.has_graph)
            ]
        inputs = [each for each, inference in self._unclaimed if inference not in found]
        was_due, self.rounds = self.is_due, self.rounds + bool(found)
        self._open, self._rows, self._marks, self._unclaimed, self.latest = {}, {}, {}, [], None
        return found if was_due else [], inputs
