"""Base classes for hooks in the styles of Classy Vision and Detectron2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..observers.observer import Observer
from ..packing import pack, unpack
from ..problems import warn


def _is_update(context: Any) -> bool:
    return context is None or bool(context.get("update", True))


def _warn_of_uncalled(hook: Observer, names: tuple[str, ...]) -> None:
    noop = vars(ClassyHook)["_noop"]
    if defined := [name for name in names if getattr(type(hook), name, noop) is not noop]:
        warn(
            f"{type(hook).__name__} defines {', '.join(defined)}, which nothing calls: a list "
            "has no event inside a step. Call it from your loop."
        )


class ClassyHook(Observer, every={"batch": 1, "epoch": 1}, keep_defaults=True):
    """A hook in the style of Classy Vision. A list calls its methods as this loop would:

        on_start(task)                    # also after a resume
        for epoch in ...:
            on_phase_start(task)
            for update in ...:
                on_step(task)             # after the optimizer's step
            on_phase_end(task)
        on_end(task)

    Args:
        frequency_new_epoch, frequency_new_batch, frequency_new_trial, priority,
        frequency_epoch, frequency_batch, frequency_trial: As for `Observer`.

    Example:
        class Hello(ClassyHook):
            def on_phase_end(self, task):
                print("an epoch is over")
    """

    def on_start(self, task: Any) -> None:
        """`task` starts or resumes."""

    def on_phase_start(self, task: Any) -> None:
        """`task` begins a training epoch."""

    def on_step(self, task: Any) -> None:
        """`task` has had an update."""

    def on_phase_end(self, task: Any) -> None:
        """`task` has had a training epoch."""

    def on_end(self, task: Any) -> None:
        """The run of `task` is over."""

    def _noop(self, *args: Any, **kwargs: Any) -> None:
        """Classy Vision's hooks assign this to the methods that they do not need."""

    def get_classy_state(self) -> dict[str, Any]:
        """What a checkpoint holds of this hook: by default, `self.state`."""
        return super().state_dict()

    def set_classy_state(self, state_dict: Mapping[str, Any]) -> None:
        """Takes back the `state_dict` that `get_classy_state` gave."""
        super().load_state_dict(state_dict)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = pack(self.get_classy_state(), f"The state of {type(self).__name__}")
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.set_classy_state(unpack(state_dict))

    def on_join_list(self, task: Any) -> None:
        inner = ("on_sample", "on_forward", "on_loss_and_meter", "on_backward", "on_update")
        _warn_of_uncalled(self, inner)

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        self.on_start(task)

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self.on_start(task)

    def on_start_epoch(self, task: Any, epoch: int) -> None:
        self.on_phase_start(task)

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if _is_update(context):
            self.on_step(task)

    def on_end_epoch(self, task: Any, epoch: int, context: Any) -> None:
        self.on_phase_end(task)

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        self.on_end(task)


class HookBase(Observer, every={"batch": 1}):
    """A hook in the style of Detectron2. A list calls its methods as this loop would:

        before_train()                    # also after a resume
        for update in ...:
            before_step()
            ...                           # all of the update's micro-batches
            after_step()
        after_train()                     # under `with obs:`, also after an exception

    Args:
        frequency_new_epoch, frequency_new_batch, frequency_new_trial, priority,
        frequency_epoch, frequency_batch, frequency_trial: As for `Observer`.

    Example:
        class Clip(HookBase):
            def after_step(self):
                self.trainer.weight.data.clamp_(-1, 1)
    """

    __trainer: Any = None
    __training = False
    __stepping = False

    def before_train(self) -> None: ...
    def before_step(self) -> None: ...
    def after_step(self) -> None: ...
    def after_train(self) -> None: ...

    @property
    def trainer(self) -> Any:
        """The list's task, unless the hook was given another."""
        own = self.__trainer
        return self.observers.task if own is None and hasattr(self, "observers") else own

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        self.__trainer = trainer

    def on_join_list(self, task: Any) -> None:
        _warn_of_uncalled(self, ("after_backward",))
        self.__training = self.observers.run.running

    def on_start_train(self, task: Any, step: int | None = None) -> None:
        self.__training, self.__stepping = True, False
        self.before_train()

    def on_resume_train(self, task: Any, start_epoch: int) -> None:
        self.on_start_train(task)

    def on_start_batch(self, task: Any, step: int, input: Any = None) -> None:
        if not self.__stepping:
            self.__stepping = True
            self.before_step()

    def on_end_batch(self, task: Any, step: int, input: Any = None, context: Any = None) -> None:
        if _is_update(context):
            self.on_start_batch(task, step)  # A trigger on the clock sends no start.
            self.__stepping = False
            self.after_step()

    def on_end_train(self, task: Any, step: int | None = None) -> None:
        if self.__training:
            self.__training = False
            self.after_train()

    def on_close_run(self, task: Any, status: str) -> None:
        self.on_end_train(task)
