"""The probes, against torch itself."""

import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from olympus_obs.probes import events, graph, nodes
from olympus_obs.probes.losses import KERNELS
from olympus_obs.probes.subscribing import _INSTALLERS, Subscription, captured
from tests.runner.loops import dataset, epoch, fit, loader, network, sgd, update

pytestmark = pytest.mark.usefixtures("small_heap")


def recorded(function, *kinds):
    seen = []
    with captured(dict.fromkeys(kinds or _INSTALLERS, seen.append), events.Detail.LABELS):
        function()
    return seen


def test_a_step_is_these_events_each_with_all_its_fields():
    optimizer = sgd(model := network())
    seen = recorded(lambda: epoch(model, optimizer, loader(8)))
    kinds = [type(event).__name__ for event in seen if type(event) in KINDS]
    assert kinds == [kind.__name__ for kind in KINDS]
    terms = [term for event in seen if type(event) is events.LossSent for term in event.loss.terms]
    for record in (*seen, *terms, *(term.call for term in terms)):
        assert len(record) == len(record._fields)


KINDS = (
    *(events.PassStarted, events.BatchFetched, events.LossCalled, events.BackwardStarted),
    *(events.BackwardEnded, events.StepStarted, events.StepEnded, events.PassEnded),
)


def test_a_probe_stays_until_its_last_user_has_left_and_each_thread_gets_its_own_events():
    original, ours, theirs = torch.autograd.backward, [], []
    subscription = Subscription({events.BackwardStarted: ours.append})

    def work():
        other = Subscription({events.BackwardStarted: theirs.append})
        fit(network(), epochs=1, batches=loader(16))
        other.close()

    (thread := threading.Thread(target=work)).start()
    thread.join()
    fit(network(), epochs=1, batches=loader(8))
    subscription.close()
    subscription.close()
    assert (len(ours), len(theirs), torch.autograd.backward) == (1, 2, original)


def test_a_handlers_error_reaches_the_loop_or_ends_its_subscription_alone():
    errors, steps = [], []
    failing = Subscription({events.StepEnded: lambda _: 1 / 0}, errors.append)
    with pytest.raises(KeyError), captured({events.StepEnded: lambda _: {}[0]}):
        fit(network())
    sound = Subscription({events.StepEnded: steps.append}, errors.append, first=True)
    fit(network(), epochs=1, batches=loader(24))
    sound.close()
    assert ([type(each) for each in errors], len(steps)) == ([ZeroDivisionError], 3)
    assert failing not in failing.stream.subscribers


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_passs_length_is_known_with_no_call_of_len(shuffle):
    class Counted(Dataset):
        asked = 0

        def __len__(self):
            self.asked += 1
            return 21

        def __getitem__(self, index):
            return index

    next(iter(DataLoader(plain := Counted(), 4, shuffle)))
    observed = Counted()
    (start,) = recorded(
        lambda: next(iter(DataLoader(observed, 4, shuffle))),
        events.PassStarted,
        events.BatchFetched,
    )[:1]
    assert (start.length, observed.asked) == (6, plain.asked)


def arguments_of(name):
    x, y, signs = torch.randn(5, 3), torch.randn(5, 3), torch.tensor([1, -1, 1, 1, -1])
    classes = torch.randint(3, (5,))
    lengths = torch.ones(5, dtype=torch.long)
    special = {
        "binary_cross_entropy": (x.sigmoid(), y.sigmoid()),
        "cosine_embedding_loss": (x, y, signs),
        "ctc_loss": (torch.randn(4, 5, 3).log_softmax(2), lengths[:, None], 4 * lengths, lengths),
        "gaussian_nll_loss": (x, y, y.exp()),
        "margin_ranking_loss": (x, y, y.sign()),
        "multilabel_margin_loss": (x, torch.randint(3, (5, 3))),
        "triplet_margin_loss": (x, y, -y),
        "triplet_margin_with_distance_loss": (x, y, -y),
    }
    by_class = name in ("cross_entropy", "nll_loss", "multi_margin_loss")
    return special.get(name, (x, classes if by_class else y.sigmoid()))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_summed_loss_weighs_what_torch_divides_its_mean_by(kernel):
    arguments, name = arguments_of(kernel.name), kernel.name
    (event,) = recorded(lambda: getattr(F, name)(*arguments, reduction="sum"), events.LossCalled)
    mean = getattr(F, name)(*arguments, reduction="batchmean" if name == "kl_div" else "mean")
    assert event.sums.total / event.sums.weight == pytest.approx(mean.item(), rel=1e-5)


def test_every_loss_of_torchs_has_a_probe_that_pickles_as_the_original():
    names = {name for name in vars(F) if name.endswith("_loss") and not name.startswith("_")}
    assert names <= {kernel.name for kernel in KERNELS}
    with captured({events.LossCalled: id}):
        pickled = pickle.dumps([torch.kl_div, F.gaussian_nll_loss])
    assert pickle.loads(pickled) == [torch.kl_div, F.gaussian_nll_loss]


@pytest.mark.parametrize("shows_hooks", [True, False], ids=["now", "as torch 2.6"])
def test_reading_a_checkpointed_loss_runs_no_forward_pass(shows_hooks, monkeypatch):
    monkeypatch.setattr(nodes, "_SHOWS_HOOKS", shows_hooks and nodes._SHOWS_HOOKS)
    model, (x, y), runs = network(), dataset(8).tensors, []

    def loss():
        runs.append(torch._C._current_graph_task_id() != -1)
        return F.cross_entropy(model(x), y) * torch.tensor(0.5)

    def train():
        update(sgd(model), checkpoint(loss, use_reentrant=False) / 4)

    (sent,) = recorded(train, events.LossSent)
    assert (runs, sent.loss.factors) == ([False, True], (0.25, None))


def test_the_usual_loss_is_read_as_any_other():
    with captured({events.LossSent: id}):
        loss = F.cross_entropy(network()(dataset(8).tensors[0]), dataset(8).tensors[1])
    assert graph.formula_sent((loss,), None) == graph.formula_of(loss)
