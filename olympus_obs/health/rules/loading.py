"""State dicts whose loading does nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from ...probes.events import StateLoaded, StateTaken
from ..records import BackwardPass
from ..rule import Rule
from ..tensors import is_readable


@dataclass
class _Taken:
    """A state dict, by its first tensor."""

    tensor: Callable[[], Any]
    updates: int
    #: Whether an older one was being kept for later, as the best so far is.
    replaces: bool
    line: str
    #: It rises when the weight that the tensor shares its storage with is trained.
    version: int = 0
    is_loaded: bool = False


class BestNotCopied(Rule):
    """A state dict that was taken before further training is loaded, and it shares its storage with
    the trained model. Not reported: one that is taken, edited and loaded back at once.
    """

    code = "best-weights-not-copied"
    share, most_remembered = 0.9, 64

    def start(self) -> None:
        self._taken: list[_Taken] = []
        #: A finding that holds unless its state dict is loaded again.
        self._waiting: tuple[_Taken, str, int] | None = None

    def state_taken(self, event: StateTaken) -> None:
        now, tensor = self.facts.updates, event.tensor()
        alive = [each for each in self._taken[-self.most_remembered :] if each.tensor() is not None]
        kept = [each.tensor() for each in alive if each.updates < now and not each.is_loaded]
        replaces = any(_is_shared(each, tensor) for each in kept)
        taken = _Taken(event.tensor, now, replaces, self.facts.line(), _version_of(tensor))
        self._taken = [*alive, taken]

    def state_loaded(self, event: StateLoaded) -> None:
        module: Any = event.module()
        facts, given = self.facts, {key: each() for key, each in event.given.items()}
        ids = set(map(id, given.values()))
        same = [each for each in self._taken if id(each.tensor()) in ids]
        # The dict may hold other tensor objects by now, as after a detach().
        taken = (same or self._taken or [_Taken(type(None), -1, False, "")])[-1]
        is_again, taken.is_loaded, is_old = taken.is_loaded, True, taken.updates < facts.updates
        if self._waiting and self._waiting[0] is taken:
            self._waiting = None
        if event.assigned or not facts.updates:
            return
        own = [(name, each) for name, each in module.named_parameters() if facts.is_trained([each])]
        shared = sum(_is_shared(given.get(name), each) for name, each in own)
        if own and shared >= self.share * len(own):
            is_wrong = is_old or (bool(same) and taken.replaces)
        else:  # Another model may follow the trained one through one view that is taken for good.
            is_wrong = bool(same) and is_old and taken.replaces
        has_moved = same and is_old and _version_of(taken.tensor()) > taken.version
        if is_old and not same:  # As after a detach(), on the way into another model.
            views = {t.data_ptr() for t in given.values() if type(t) is Tensor and is_readable(t)}
            trained = [t for each in facts.trained.values() if (t := each()) is not None]
            has_moved = any(each.data_ptr() in views for each in filter(is_readable, trained))
        if not is_wrong and (is_again or not has_moved or not taken.updates):
            return
        message = (
            f"load_state_dict(){facts.line()} gets a state dict that shares its storage with "
            "the trained model, so it holds the latest weights, and not those from when it "
            f"was taken{taken.line}. Keep copy.deepcopy(model.state_dict()) instead."
        )
        if is_wrong:
            self.report(message)
        self._waiting = taken, message, facts.step

    def run_ended(self) -> None:
        if self._waiting is not None:
            self.report(*self._waiting[1:])


def _version_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None or is_lazy(tensor) or tensor.is_inference() else tensor._version


def _is_shared(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or not (is_readable(one) and is_readable(other)):
        return False
    return one.data_ptr() == other.data_ptr() and one.device == other.device


class NotLoaded(Rule):
    """A load with `strict=False` matched nothing, or little of both the model and the state dict,
    or left most of the model's weights behind under other names. Not reported: a backbone or an
    adapter that is loaded whole, and a load that a better one follows.
    """

    code = "weights-not-loaded"
    little, renamed = 0.1, 0.5

    def start(self) -> None:
        #: By the module's id: a finding, which waits for training to go on, and its parameters.
        self._waiting: dict[int, tuple[str, set[int]]] = {}

    def state_loaded(self, event: StateLoaded) -> None:
        module: Any = event.module()
        own = {name: each for name, each in module.named_parameters() if not is_lazy(each)}
        missing = [name for name in event.missing if name in own]
        given = {key: t for key, each in event.given.items() if (t := each()) is not None}
        unused = [given[key] for key in event.unexpected if key in given]
        whole = sum(each.numel() for each in own.values())
        matched = whole - sum(own[name].numel() for name in missing)
        alike = Counter(own[name].shape for name in missing) & Counter(t.shape for t in unused)
        is_renamed = sum(shape.numel() * n for shape, n in alike.items()) >= self.renamed * whole
        is_little = matched < self.little * whole and 2 * len(unused) > len(given)
        if not missing or not (is_renamed or is_little or len(unused) == len(given)):
            ids = set(map(id, own.values()))
            self._waiting = {key: each for key, each in self._waiting.items() if not each[1] & ids}
            return
        keys = "The state dict is empty"
        if event.unexpected:
            keys = f"The state dict has {event.unexpected[0]!r}"
        elif given:
            keys = f"The state dict has only {len(given)} keys"
        message = (
            f"load_state_dict(strict=False){self.facts.line()} filled {len(own) - len(missing)} of "
            f"the {len(own)} parameters of {type(module).__name__}, and the others stay as they "
            f"were. {keys}, and the model wants {missing[0]!r}. Make the keys match, and check "
            "the missing_keys that the call returns."
        )
        self._waiting[id(module)] = message, set(map(id, own.values()))

    def backward_started(self, backward: BackwardPass) -> None:
        if self._waiting:
            self.run_ended()

    def run_ended(self) -> None:
        for message, _ in self._waiting.values():
            self.report(message)
