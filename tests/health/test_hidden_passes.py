"""Forward passes that no probe of modules sees: compiled ones, and those of an observer."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import olympus_obs as oo
from tests.health.cases import WIDTH, accuracy, batched, blobs, mlp, module
from tests.runner.loops import evaluate, sgd, update

pytestmark = pytest.mark.usefixtures("small_heap")
(X, Y), HELD_OUT = blobs(336), blobs(64, 1)


def noisy(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x + torch.randn_like(x), y


def held_out(x=HELD_OUT[0], y=HELD_OUT[1], **options):
    return batched(x, y, shuffle=False, **options)


def stuck():
    return module(lambda self, x: self.net(F.dropout(x, 0.1)), net=mlp())


#: What differs from a sound loop, and the finding for that.
MISTAKES = [
    ({}, None),
    ({"scored": held_out(X[-64:], Y[-64:])}, "data-leak"),
    ({"scored": held_out(collate_fn=noisy)}, "random-evaluation"),
    ({"scored": held_out(HELD_OUT[0] * 10)}, "input-scale"),
    ({"make": stuck}, "evaluating-in-train-mode"),
]


@pytest.fixture
def compiled():
    """Gives what a loop comes to with `Health` and without, the graphs that it made included."""

    def outcome(loop, watched):
        graphs, health = [], oo.Health(ignore=["data-bound"])
        torch.compiler.reset()
        torch.manual_seed(0)
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            oo.observe(oo.ObserverList(health)) if watched else contextlib.nullcontext(),
        ):
            model = loop({"backend": lambda graph, _: graphs.append(graph.code) or graph})
        said = [str(each.message) for each in caught if each.category is oo.ObserverWarning]
        state = [each.tolist() for each in (*model.state_dict().values(), torch.get_rng_state())]
        return (state, graphs), [each.partition(":")[0] for each in said]

    def check(loop, code):
        (bare, _), (watched, codes) = outcome(loop, False), outcome(loop, True)
        assert watched == bare and bare[1]
        assert codes == [code] * bool(code)

    return check


def classifying(wrap, make=mlp, scored=None, scale=1, sets_eval=True):
    def loop(options):
        optimizer, data = sgd(plain := make(), 0.05 / scale**2), batched(X * scale, Y, size=6)
        model = wrap(plain, **options)
        for _ in range(2):  # Each is long enough for the close look to end and to begin again.
            for x, y in data:
                update(optimizer, F.cross_entropy(model(x), y))
            plain.train(not sets_eval)
            evaluate(model, scored or held_out(HELD_OUT[0] * scale))
            plain.train()
        return plain

    return loop


def scaling():
    return module(lambda self, x: self.net(x / 100), net=mlp(), unused=nn.Dropout())


def mixing():
    return module(lambda self, x: self.net(x - x.mean(0)), net=mlp(nn.BatchNorm1d(12)))


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        *MISTAKES[1:],
        ({"make": lambda: mlp(nn.Dropout(0.1), nn.BatchNorm1d(12))}, None),
        ({"make": lambda: mlp(nn.Dropout(0.1)), "sets_eval": False}, "evaluating-in-train-mode"),
        ({"make": mixing}, "batch-mixed"),
        ({"scale": 30}, "input-scale"),
        ({"make": scaling, "scale": 100, "sets_eval": False}, None),
    ],
)
def test_a_compiled_model_gets_its_finding_and_is_compiled_and_trained_as_ever(
    compiled, changes, code
):
    compiled(classifying(torch.compile, **changes), code)


def in_place(model, **options):
    model = module(lambda self, x: self.net(x), net=model)
    model.compile(**options)
    return model


def in_a_function(model, **options):
    inner = torch.compile(model, **options)
    return torch.compile(lambda x: inner(x), fullgraph=True, **options)


def only_the_head(model, **options):
    return nn.Sequential(model[:2], torch.compile(model[2], **options))


@pytest.mark.parametrize(
    ("wrap", "changes", "code"),
    [(in_place, *MISTAKES[1]), (in_a_function, *MISTAKES[2]), (only_the_head, *MISTAKES[0])],
)
def test_the_loaders_batches_stand_for_calls_that_are_hidden(compiled, wrap, changes, code):
    compiled(classifying(wrap, **changes), code)


@pytest.mark.parametrize("padding", [(2, 0), (1, 1)])
def test_a_compiled_language_model_that_takes_its_own_loss(compiled, padding):
    def forward(self, tokens, targets):
        return F.cross_entropy(self.mix(F.pad(self.embed(tokens).mT, padding)), targets)

    def loop(options):
        plain = module(forward, embed=nn.Embedding(12, 8), mix=nn.Conv1d(8, 12, 3))
        model, optimizer = torch.compile(plain, **options), sgd(plain)
        for tokens in torch.randint(1, 4, (6, 4, 9)).cumsum(2) % 12:
            update(optimizer, model(tokens[:, :-1].clone(), tokens[:, 1:].clone()))
        return plain

    compiled(loop, "future-leak" if padding[1] else None)


def listed(observer_of, make=mlp, scored=None, watched=True, also=id):
    torch.manual_seed(0)
    health, optimizer, data = oo.Health(ignore=["data-bound"]), sgd(model := make()), batched(X, Y)
    observer = observer_of(model, held_out() if scored is None else scored)
    obs = oo.ObserverList(*[health] * watched, observer, task=model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in obs.epochs(3):
            for x, y in obs.batches(data):
                update(optimizer, F.cross_entropy(model(x), y))
            also(model)
    codes = [str(each.message).partition(":")[0] for each in caught]
    return codes, observer.value(), [each.tolist() for each in model.parameters()]


def validation(model, loader, /, **options):
    return oo.Validation(loader, loss_fn=F.cross_entropy, **options)


@pytest.mark.parametrize(("changes", "code"), MISTAKES)
def test_the_passes_of_a_validation_are_checked_and_give_the_same_values(changes, code):
    codes, *outcome = listed(validation, **changes)
    assert codes == [code] * bool(code)
    assert [[], *outcome] == list(listed(validation, **changes, watched=False))


@pytest.mark.parametrize(
    "observer_of",
    [
        lambda model, loader: validation(model, loader).every(epoch=0),
        lambda model, loader: validation(model, list(loader), max_batches=3),
        lambda model, loader: validation(model, loader).every(global_step=20),
        lambda model, loader: oo.Evaluate(lambda: {"accuracy": accuracy(model, loader)}),
    ],
)
def test_a_leak_is_found_however_an_observer_evaluates(observer_of):
    assert listed(observer_of, **MISTAKES[1][0])[0] == ["data-leak"]


def test_what_only_looks_wrong_beside_a_validation():
    def in_train_mode(model, loader):
        def step(batch):
            return {"loss": F.cross_entropy(model.train()(batch[0]), batch[1])}

        return oo.Validation(loader, oo.Loss(), step=step)

    part = DataLoader(Subset(TensorDataset(X, Y), range(100, 164)), 16)
    unlabelled = batched(torch.randn(64, WIDTH), torch.zeros(64).long())
    assert listed(validation, also=lambda model: evaluate(model, part))[0] == []
    assert listed(validation, scored=unlabelled)[0] == []
    assert listed(in_train_mode, make=lambda: mlp(nn.Dropout()))[0] == []
    assert listed(lambda m, data: validation(m, data, model=copy.deepcopy(m)), scored=part)[0] == []
