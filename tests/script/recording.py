"""Sequences of events as the probes would emit them, written with no torch."""

from itertools import count

from olympus_obs.probes import events
from olympus_obs.probes.events import Formula, LossCall, OptimizerInfo, Place, Source, Sums, Term
from olympus_obs.script.evaluations import means
from olympus_obs.script.interpreter import Interpreter
from olympus_obs.script.listener import Listener


def optimizer(number, *parameters):
    return OptimizerInfo(number, frozenset(parameters), shapes=len(parameters))


FIRST = optimizer(0, 1, 2)


class Recording(Listener):
    """It feeds an interpreter, and notes what that tells. Each event takes a second."""

    def __init__(self, *optimizers):
        self.interpreter = Interpreter()
        self.interpreter.set_listeners((self,))
        self._handlers = self.interpreter.handlers()
        self._handlers[events.BackwardEnded] = self.interpreter.backward_ended
        self._handlers[events.ModuleCalled] = self.interpreter.module_called
        self._clock, self._numbers = count(), count()
        self.told, self.updates, self.looked = [], [], []
        unused = frozenset(each.number for each in optimizers)
        self.send(events.OptimizersFound(optimizers, unused))

    def send(self, event):
        self._handlers[type(event)](event)

    def updated(self, update):
        self.updates.append(update)
        self.told.append(update.losses)
        self.looked += [len(self.updates)] * self.interpreter.looks.closely

    def epoch_ended(self):
        self.told.append("epoch")

    def evaluated(self, evaluation):
        rounds = self.interpreter.rounds
        values = means([evaluation.share(rounds)])
        self.told.append({f"{evaluation.name}_{name}": each for name, each in values.items()})

    def end(self):
        self.interpreter.flush()
        return self.told

    def batches(self, data, sizes, grad=True, chosen=None, exhausts=True):
        number = next(self._numbers)
        self.send(events.PassStarted(number, Source(data, None, chosen)))
        for size in sizes:
            self.send(events.BatchFetched(number, size, next(self._clock), next(self._clock), grad))
            yield size
        self.send(events.PassEnded(number, exhausts, next(self._clock)))

    def loss(self, value, rows=4, graph=True, eval_mode=False, site=0, loops=()):
        call = LossCall(next(self._numbers), "mse_loss", "mean", rows, rows, rows)
        may_evaluate = not graph or eval_mode or self.interpreter.attention.evaluating
        sums = Sums(float(value * rows), rows) if may_evaluate else None
        place = Place(site, frozenset(loops))
        self.send(
            events.LossCalled(call, next(self._clock), graph, eval_mode, sums=sums, place=place)
        )
        return Formula(value, (), (Term(call, 1.0, False, rows, samples=rows),))

    def backward(self, loss, factor=None, leaves=(1, 2), cleared=False, eval_mode=False):
        if factor is not None:
            loss = loss._replace(value=loss.value * factor, factors=(factor,))
        reach = events.Reach(dict.fromkeys(leaves)) if self.interpreter.attention.closely else None
        self.send(events.BackwardStarted(next(self._clock), loss, eval_mode, cleared, reach))
        self.send(events.BackwardEnded(now := next(self._clock), now - 1))

    def step(self, info=FIRST, rate=0.1):
        self.send(events.StepStarted(info, next(self._clock)))
        self.send(events.StepEnded(info, next(self._clock), ((0, rate, None),)))

    def update(self, value, rows=4, info=FIRST):
        self.backward(self.loss(value, rows), leaves=info.parameters)
        self.step(info)

    def epoch(self, data="training", sizes=(4, 4), **options):
        for size in self.batches(data, sizes, **options):
            self.update(1.0, size)

    def evaluate(self, data, value=2.0, **options):
        for size in self.batches(data, (4, 4), grad=False, **options):
            self.loss(value, size, graph=False)
