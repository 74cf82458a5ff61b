"""The class behind `lightning_callback`, apart because defining it imports Lightning."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..observers.observer_list import ObserverList
from ..observers.saving import joined_ranks
from ..packing import pack
from .adapter import Adapter, load_saved


def _limit(count: float | None) -> int | None:
    """Lightning has three ways to say that there is none."""
    return None if count is None or count < 0 or math.isinf(count) else int(count)


class LightningCallback(Callback):
    def __init__(self, obs: ObserverList) -> None:
        self._obs, self._adapter = obs, Adapter(obs)
        self._fitting = False
        self._updates = 0
        self._validating_since = 0.0
        self._logged: dict[str, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fitting = stage == "fit"

    def _pass_on_stop(self, trainer: Trainer) -> None:
        trainer.should_stop = trainer.should_stop or self._obs.should_stop

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        limits = map(_limit, (trainer.max_epochs, trainer.num_training_batches, trainer.max_steps))
        self._adapter.start(pl_module, trainer.global_step > 0, *limits)
        self._adapter.reach_epoch(trainer.current_epoch + 1)
        self._pass_on_stop(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adapter.start_epoch(trainer.current_epoch + 1)
        self._pass_on_stop(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # After some resumes, Lightning begins an epoch without its hook.
        self._adapter.start_epoch(trainer.current_epoch + 1)
        self._adapter.start_batch(batch)
        self._updates = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        given = outputs if isinstance(outputs, Mapping) else {"loss": outputs}
        results = {key: value for key, value in given.items() if value is not None}
        if "loss" in results and trainer.accumulate_grad_batches > 1:  # Lightning divided it.
            results["loss"] = results["loss"] * trainer.accumulate_grad_batches
        self._adapter.end_batch(batch, results | {"update": trainer.global_step > self._updates})
        self._convert_max_steps(trainer)
        self._pass_on_stop(trainer)

    def _convert_max_steps(self, trainer: Trainer) -> None:
        """Lightning counts each optimizer's step, and the list one for all that share a batch."""
        ours, theirs = self._obs.clock.global_step, trainer.global_step
        if 0 < ours < theirs and (limit := _limit(trainer.max_steps)):
            left = math.ceil(max(0, limit - theirs) * ours / theirs)
            self._obs.set_totals(max_steps=ours + left)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged = dict(trainer.callback_metrics)
        self._obs.wait_for_device()
        self._validating_since = self._obs.clock.timer()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._fitting or trainer.sanity_checking:
            return
        self._obs.discount_time(self._validating_since)
        # The dict also holds what training logged. A value logged anew is another tensor.
        logged = trainer.callback_metrics.items()
        if values := {name: value for name, value in logged if value is not self._logged.get(name)}:
            self._obs.publish(**values)
        self._pass_on_stop(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adapter.end_epoch()
        self._pass_on_stop(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._obs.end_train()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._obs.run.running:
            self._obs.__exit__(type(exception), exception, exception.__traceback__)

    @property
    def state_key(self) -> str:
        return f"olympus_obs:{self._obs.name}" if self._obs.name else "olympus_obs"

    def state_dict(self) -> dict[str, Any]:
        # Lightning asks every rank, and writes only the first one's answer.
        state = self._obs.state_dict()
        if self._obs.ranks.size > 1:  # Unpickling would put each tensor on its sender's device.
            state = pack(state, "The list's state", copy=False, host=True)
        return joined_ranks(self._obs.ranks.gather("a checkpoint", state))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fitting:  # Testing an earlier checkpoint must not wind the list back.
            load_saved(self._obs, state_dict)
