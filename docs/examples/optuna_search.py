"""Searches learning rate and width on the digits with Optuna, and prunes poor trials."""

import tempfile
from pathlib import Path

import optuna
from grid_search import run_trial

import olympus_obs as oo


def main():
    # This study lives in memory and numbers its trials from 0, so it needs a new folder.
    Path("runs").mkdir(exist_ok=True)
    directory = tempfile.mkdtemp(prefix="optuna-", dir="runs")
    table = oo.TrialTable("validation_loss", directory=directory)

    def objective(trial):
        trial.suggest_float("lr", 1e-4, 1e-1, log=True)
        trial.suggest_int("width", 16, 256, log=True)
        pruning = oo.OptunaPruning(trial, "validation_loss")
        return run_trial(directory, trial.number, trial.params, table, pruning)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(3)
    optuna.create_study(sampler=sampler, pruner=pruner).optimize(objective, n_trials=12)
    table.report()
    print(f"\nCompare them with: olympus-obs compare {directory}")


if __name__ == "__main__":
    main()
