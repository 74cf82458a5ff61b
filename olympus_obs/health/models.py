"""Which modules an optimizer trains, and what its parameters are called."""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence

from torch import Tensor
from torch.nn import Module, MultiheadAttention, RNNBase
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..probes import private
from ..probes.census import Census, parameters_of


def describe(parameters: Sequence[Tensor], census: Census) -> str:
    """Such as "fc.weight and fc.bias in Net". It names a few of one model, and counts the rest."""
    wanted = set(map(id, parameters))
    text, others = f"a tensor of shape {tuple(parameters[0].shape)}", len(wanted) - 1
    for model in census.models():
        names = {id(each): name for name, each in model.named_parameters() if id(each) in wanted}
        if id(parameters[0]) in names:
            shown = [name.replace("_orig_mod.", "") for name in names.values()]
            if len(shown) > 3:
                shown[2:] = [f"{len(shown) - 2} more"]
            listed = " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
            # A layer on its own is best known by its sizes.
            sizes = "" if list(model.children()) else model.extra_repr()
            text = f"{listed} in {type(model).__name__}{f'({sizes})' if sizes else ''}"
            others = len(wanted) - len(names)
            break
    return f"{text} and {others} more elsewhere" if others else text


def meant_to_stay(modules: list[Module], optimized: set[int]) -> set[int]:
    """The parameters that a loop leaves out of its optimizers on purpose.

    They are those of a module in eval mode, such as a network that gives a perceptual loss, and
    those of a copy of the trained model, such as a target network.
    """

    def layout(module: Module) -> tuple[object, ...]:
        named = module.named_parameters()
        return type(module), *((name, is_lazy(each) or each.shape) for name, each in named)

    numbered = {id(c) for m in modules for name, c in m.named_children() if name.isdigit()}
    inner = {id(child) for module in modules for child in module.children()}
    whole = [
        m for m in modules if id(m) not in numbered and (id(m) not in inner or list(m.children()))
    ]
    trained = {layout(m) for m in whole if optimized.issuperset(map(id, m.parameters()))}
    others = [m for m in whole if optimized.isdisjoint(map(id, m.parameters()))]
    copies = {id(each) for m in others if layout(m) in trained for each in m.parameters()}
    return copies | {id(p) for m in modules if not m.training for p in m.parameters(recurse=False)}


def is_loaded(weight: Tensor | None, loaded: Container[int]) -> bool:
    """`from_pretrained` of transformers fills weights with no `load_state_dict`, and marks them."""
    return id(weight) in loaded or hasattr(weight, "_is_hf_initialized")


def depends_on_mode(module: Module) -> bool:
    if isinstance(module, private.BATCH_NORM):
        return bool(module.track_running_stats)
    if isinstance(module, RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    if isinstance(module, MultiheadAttention):
        return bool(module.dropout > 0)
    return isinstance(module, private.DROPOUT) and bool(module.p > 0)


class Trained:
    """The smallest module that has all of an optimizer's parameters in one model.

    So a head that is trained on a frozen backbone is judged alone. It holds the modules weakly.
    """

    def __init__(self, module: Module, trained: set[int]) -> None:
        self.name = type(module).__name__
        # The mode of a wrapper says nothing of the model's, nor does that of a batch
        # normalization, which a loop may switch on alone to adapt its statistics.
        self._owners = [
            weakref.ref(part)
            for part in module.modules()
            if not isinstance(part, private.BATCH_NORM)
            and not trained.isdisjoint(map(id, part.parameters(recurse=False)))
        ]
        self._weights = [weakref.ref(each) for each in module.parameters() if id(each) in trained]
        self._sensitive = [weakref.ref(part) for part in module.modules() if depends_on_mode(part)]
        self.depends_on_mode = bool(self._sensitive)
        self._norms = [ref for ref in self._sensitive if isinstance(ref(), private.BATCH_NORM)]

    def is_training(self) -> bool:
        return any(getattr(owner(), "training", True) for owner in self._owners)

    def all_in_eval_mode(self) -> bool:
        if self.is_training():
            return False
        return not any(getattr(part(), "training", True) for part in self._sensitive)

    def was_loaded(self, loaded: Container[int]) -> bool:
        """Whether any of its trained weights came from a state dict."""
        return any(is_loaded(each(), loaded) for each in self._weights)

    def running_means(self) -> list[Tensor]:
        means = (getattr(each(), "running_mean", None) for each in self._norms)
        return [each for each in means if each is not None]

    def has(self) -> str:
        dropout = len(self._sensitive) > len(self._norms)
        kinds = ["dropout"] * dropout + ["batch normalization"] * bool(self._norms)
        return " and ".join(kinds)


def trained_by(optimizer: Optimizer, census: Census) -> list[Trained]:
    trained = {id(each) for each in parameters_of(optimizer) if each.requires_grad}
    found: dict[int, Module] = {}
    for model in census.models():
        if own := trained.intersection(map(id, model.parameters())):
            module = _smallest_with(model, own)
            found[id(module)] = module
    return [Trained(module, trained) for module in found.values()]


def _smallest_with(module: Module, wanted: set[int]) -> Module:
    """A parent that adds no parameter stays, as its dropout belongs to the same model."""
    everything = set(map(id, module.parameters()))
    for child in module.children():
        if wanted <= set(map(id, child.parameters())):
            inner = _smallest_with(child, wanted)
            wraps = len(list(module.children())) == 1
            if wraps or everything != set(map(id, inner.parameters())):
                return inner
    return module
