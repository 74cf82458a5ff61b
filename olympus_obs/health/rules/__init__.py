"""The built-in rules. They use only what a user's rule may."""

from ..rule import Rule
from . import data, dependence, gradients, graphs, inputs, learning, loading, losses, modes
from . import optimizers, parameters, replicas, schedules, updates

RULES: tuple[type[Rule], ...] = (
    gradients.NotCleared,
    gradients.NotClearedByHand,
    gradients.Discarded,
    gradients.WrongClipping,
    updates.NoUpdate,
    updates.NoBackward,
    parameters.NotOptimized,
    parameters.BuiltInForward,
    parameters.WithoutGradient,
    optimizers.Recreated,
    schedules.NotStepped,
    schedules.WrongPace,
    schedules.WrongPlateau,
    modes.TrainingInEvalMode,
    modes.EvaluatingInTrainMode,
    losses.WrongLossInput,
    losses.Broadcasts,
    losses.PaddingInLoss,
    learning.Diverging,
    learning.NotFinite,
    learning.NotLearning,
    graphs.GraphKept,
    loading.BestNotCopied,
    loading.NotLoaded,
    data.SameOrder,
    data.SortedLabels,
    data.RepeatedSamples,
    data.DataBound,
    inputs.DataLeak,
    inputs.RandomEvaluation,
    inputs.InputScale,
    dependence.BatchMixed,
    dependence.FutureLeak,
    replicas.RanksDiverged,
)
