"""The event rule for trials, and the clean start that each one gets."""

from __future__ import annotations

from typing import Any

from .loop import Events
from .run import Trial


def new_trial(events: Events, parameters: Any, uid: Any) -> None:
    run = events.run
    if run.trial is not None and not run.trial_over:
        if run.started and run.status == "new" and str(uid) == str(run.trial.uid):
            run.trial = run.trial._replace(parameters=parameters, uid=uid)
            return  # It was open in the state that the list was restored from.
        if run.left:  # Nobody ended it, so an exception did.
            run.close("failed")
        end_trial(events)
    if run.trial_over:
        run.reset_list()
    trained = events.clock.position > 0 or events.sent or run.status not in ("new", "running")
    if trained:
        events.end_train()
    run.trials += 1
    run.trial = Trial(run.trials, parameters, uid)
    events.dispatcher.send_due("new_trial", *run.trial)
    if trained:
        run.end_trial()


def end_trial(events: Events) -> None:
    run = events.run
    if run.running:
        events.end_train()
    if run.trial is None:
        new_trial(events, {}, run.trials + 1)
    run.end_trial()
