"""The class behind `transformers_callback`, apart because defining it imports transformers."""

from __future__ import annotations

import math
import sys
import traceback
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..data.loaders import length_of
from ..observers.batch import arrays_in
from ..observers.observer_list import ObserverList
from ..observers.saving import joined_ranks
from ..problems import warn
from .adapter import Adapter, load_saved

_TIMINGS = (
    "_runtime",
    "_samples_per_second",
    "_steps_per_second",
    "_model_preparation_time",
    "_jit_compilation_time",
)


def _calling_trainer() -> tuple[Trainer, str | None]:
    """With the checkpoint that it resumes from. A callback is given neither."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        names = frame.f_locals
        if isinstance(names.get("self"), Trainer) and "resume_from_checkpoint" in names:
            return names["self"], names["resume_from_checkpoint"]
    raise RuntimeError("transformers_callback needs to be among the callbacks of a Trainer.")


class TransformersCallback(TrainerCallback):
    """A callback hears of the loss only as a mean over `logging_steps`, and of a checkpoint only
    when it is complete. So this one wraps three of the Trainer's methods while it trains.
    """

    def __init__(self, obs: ObserverList) -> None:
        self._obs, self._adapter = obs, Adapter(obs)
        self._file = f"olympus_obs-{obs.name}.pt" if obs.name else "olympus_obs.pt"
        self._wrapping = ExitStack()
        self._training = False
        self._loss: Any = 0.0
        self._rows = 0
        self._tokens: torch.Tensor | None = None
        self._eval_sets = self._evaluations_due = 0
        self._idle_since = 0.0

    def on_train_begin(
        self, args: Any, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        trainer, checkpoint = _calling_trainer()
        self._wrapping.close()  # No callback hears of an exception.
        if self._training and self._obs.run.running:
            self._obs.__exit__(RuntimeError, RuntimeError("The Trainer starts again."), None)
        resumes = state.global_step > 0 and self._load(Path(checkpoint or ""))
        self._wrap(trainer, "training_step", partial(self._training_step, args))
        self._wrap(trainer, "_load_best_model", self._load_best_model)
        self._wrap(trainer, "save_model", partial(self._save_model, state))
        self._training, self._evaluations_due = True, 0
        self._eval_sets = len(sets) if isinstance(sets := trainer.eval_dataset, dict) else 1
        batches = length_of(given["train_dataloader"])
        updates = batches and math.ceil(batches / args.gradient_accumulation_steps)
        epochs = state.num_train_epochs if batches else None
        self._adapter.start(given["model"], resumes, epochs, updates, state.max_steps)
        self._adapter.reach_epoch(int(state.epoch or 0) + 1)
        self._pass_on_stop(control)

    def _wrap(self, trainer: Trainer, name: str, wrapper: Any) -> None:
        own = vars(trainer)
        if name in own:
            self._wrapping.callback(own.__setitem__, name, own[name])
        else:
            self._wrapping.callback(own.pop, name, None)
        own[name] = partial(wrapper, getattr(trainer, name))

    def _training_step(
        self, args: Any, step: Any, model: Any, inputs: Any, *more: Any, **kwargs: Any
    ) -> Any:
        """The Trainer has divided each micro-batch's loss, so their sum is the update's."""
        self._rows += next((len(array) for array in arrays_in(inputs) if array.ndim), 1)
        targets = more[0] if more else kwargs.get("num_items_in_batch")
        if targets is not None and getattr(inputs.get("labels"), "ndim", 0) > 1:
            # The Trainer's count is that of all ranks, or else of one device of this process.
            share = 1 / args.world_size if args.average_tokens_across_devices else args.n_gpu or 1
            self._tokens = torch.as_tensor(targets).flatten()[0] * share
        loss = step(model, inputs, *more, **kwargs)
        self._loss = self._loss + loss.detach().float()
        return loss

    def _load_best_model(self, load: Any, *args: Any, **kwargs: Any) -> None:
        """A validation that is due at the end has to measure the last weights."""
        self._obs.end_train()
        load(*args, **kwargs)

    def _pass_on_stop(self, control: TrainerControl) -> None:
        control.should_training_stop = control.should_training_stop or self._obs.should_stop
        if control.should_evaluate or control.should_save:
            self._obs.wait_for_device()
        self._idle_since = self._obs.clock.timer()

    def on_epoch_begin(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        if self._evaluations_due:
            self._evaluations_due = 0
            self._adapter.end_epoch()
        self._adapter.start_epoch(0)
        self._pass_on_stop(control)

    def on_step_begin(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        self._loss, self._rows, self._tokens = 0.0, 0, None
        self._adapter.start_batch(None)

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        tokens = {} if self._tokens is None else {"tokens": self._tokens}
        self._adapter.end_batch(None, {"loss": self._loss, "batch_size": self._rows, **tokens})
        self._pass_on_stop(control)

    def on_epoch_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        if control.should_training_stop and (state.epoch or 0) % 1:
            return  # The epoch was cut short, and a resume would go on with it.
        if control.should_evaluate:  # The epoch's row and decisions wait for those values.
            self._evaluations_due = self._eval_sets
        else:
            self._adapter.end_epoch()
        self._pass_on_stop(control)

    def on_evaluate(self, args: Any, state: Any, control: TrainerControl, **given: Any) -> None:
        if not self._training or not self._obs.run.running:
            return
        self._obs.discount_time(self._idle_since)
        metrics = given["metrics"].items()
        self._obs.publish(**{k: v for k, v in metrics if k != "epoch" and not k.endswith(_TIMINGS)})
        if self._evaluations_due:
            self._evaluations_due -= 1
            if not self._evaluations_due:
                self._adapter.end_epoch()
        elif self._obs.run.shared:  # Or a decision would wait for the ranks' next exchange.
            self._obs.sync("an evaluation")
        self._pass_on_stop(control)

    def on_save(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        self._obs.discount_time(self._idle_since)
        self._pass_on_stop(control)

    def on_train_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        self._wrapping.close()
        self._training = False
        self._obs.end_train()

    def _save_model(
        self, state: TrainerState, save: Any, output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """The Trainer writes its own state last, so a checkpoint that has that has the list's."""
        save(output_dir, *args, **kwargs)
        folder = Path(output_dir or "")
        if folder.name == f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}":
            saved = joined_ranks(self._obs.ranks.gather("a checkpoint", self._obs.state_dict()))
            if state.is_local_process_zero and folder.is_dir():
                torch.save(saved, folder / self._file)

    def _load(self, folder: Path) -> bool:
        if not (path := folder / self._file).exists():
            warn(
                f"The Trainer resumes from {folder}, which has no {self._file}, so the list starts "
                "afresh and counts its steps from here."
            )
            return False
        load_saved(self._obs, torch.load(path, map_location="cpu", weights_only=True))
        return True
