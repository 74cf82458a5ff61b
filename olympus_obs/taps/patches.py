"""The taps themselves: they are in place while anyone listens, and each calls the original."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import ref

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from ..observers.view import RunView
from . import private
from .backward import NOTE, SCALED
from .loop import Deliberate, Listener, Loop
from .passes import LoaderPass

Function = Callable[..., Any]

_loops: dict[int, Loop] = {}  # By thread.
_undo = ExitStack()
_lock = threading.RLock()
#: What this version of torch keeps the taps from seeing.
unseen: list[str] = []

if sys.platform != "win32":  # A forked child, such as a loader's worker, is not the loop.
    os.register_at_fork(after_in_child=_loops.clear)


def listen(*listeners: Listener, timer: Callable[[], float]) -> Loop:
    """Has the listeners told of this thread's loop."""
    with _lock:
        if not _loops:
            _install()
        loop = _loops.setdefault(threading.get_ident(), Loop(timer))
        loop.holders += listeners
        loop.set_listeners(loop.listeners + listeners)
    return loop


def stop_listening(*listeners: Listener) -> None:
    with _lock:
        for thread, loop in list(_loops.items()):
            loop.holders = tuple(each for each in loop.holders if each not in listeners)
            loop.set_listeners(tuple(each for each in loop.listeners if each not in listeners))
            if not loop.holders:
                del _loops[thread]
        if not _loops:
            _undo.close()


def guarded(loop: Loop, function: Function, *args: Any) -> Any:
    """Runs our own code, unseen by the taps and by torch.compile. Its failure is not the loop's."""
    compiler, busy, loop.busy = private.swap_compiler(None), loop.busy, True
    try:
        try:
            return function(*args)
        except Exception as error:
            listeners = loop.listeners
            loop.set_listeners(())
            for listener in listeners[:1]:
                listener.failed(error)
            return None
    except Deliberate as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__
    finally:
        loop.busy = busy
        private.swap_compiler(compiler)


def _own_loop() -> Loop | None:
    """The loop that the present call belongs to, if it is the user's own."""
    loop = _loops.get(threading.get_ident())
    if loop is None or loop.busy or not loop.listeners or RunView.any_in_hook():
        return None
    return loop


def _watching() -> Loop | None:
    """The same for a call whose tensors we read, which must be ordinary values."""
    if (loop := _own_loop()) is None:
        return None
    compiler = private.swap_compiler(None)
    recording = private.is_recording()
    private.swap_compiler(compiler)
    return None if recording else loop


# Each of the following makes a tap from the original. While torch.compile reads a tap, it is to
# find nothing there but the call of the original.


def _tap_backward(original: Function) -> Function:
    def backward(tensors: Any = None, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (loop := _watching()) is None:
            return original(tensors, grad_tensors, *args, **kwargs)
        roots = tuple(tensors) if isinstance(tensors, list | tuple) else (tensors,)
        inputs = kwargs.get("inputs")
        seen = guarded(loop, loop.backward_begins, roots, grad_tensors is not None, inputs)
        loop.busy = True  # Activation checkpointing runs losses and backward passes in here.
        try:
            result = original(tensors, grad_tensors, *args, **kwargs)
        finally:
            loop.busy = False
        if seen is not None:
            guarded(loop, loop.backward_ended, seen)
        return result

    return backward


def _tap_loss(original: Function, kernel: private.LossKernel) -> Function:
    def loss(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_compiling() and len(args) > kernel.reduction and (loop := _watching()):
            guarded(loop, loop.loss_called, kernel, args, result)
        return result

    return loss


def _tap_dropout(original: Function) -> Function:
    def dropout(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and len(args) == 3 and args[2] and args[1]:
            loop = _loops.get(threading.get_ident())
            if loop is not None and loop.may_be_evaluating() and _watching():
                guarded(loop, loop.dropped_out, sys._getframe(1))
        return original(*args, **kwargs)

    return dropout


def _tap_iter(original: Function) -> Function:
    def __iter__(self: Any) -> Any:
        if is_compiling() or (loop := _watching()) is None:
            return original(self)
        pass_ = loop.fetching = guarded(loop, loop.pass_begins, self)
        try:
            iterator = original(self)
        finally:
            loop.fetching = None
        if pass_ is not None:
            pass_.iterator, loop.passes[iterator] = ref(iterator), pass_
        return iterator

    return __iter__


def _tap_next(original: Function) -> Function:
    def __next__(self: Any) -> Any:
        if is_compiling() or (loop := _own_loop()) is None:
            return original(self)
        if (pass_ := loop.passes.get(self)) is None:
            return original(self)
        asked, loop.fetching, loop.busy = loop.timer(), pass_, True
        try:
            batch = original(self)
        except StopIteration:
            loop.fetching, loop.busy = None, False
            guarded(loop, loop.exhausted, pass_)
            raise
        finally:
            loop.fetching, loop.busy = None, False
        guarded(loop, loop.fetched, pass_, batch, loop.timer() - asked)
        return batch

    return __next__


def _tap_indices(original: Function) -> Function:
    def next_indices(self: Any) -> Any:
        indices = original(self)
        loop = None if is_compiling() else _loops.get(threading.get_ident())
        pass_ = None if loop is None else loop.fetching
        if pass_ is not None and pass_.dataset_id == id(private.dataset_of(self)):
            pass_.note_indices(indices)
        return indices

    return next_indices


def _tap_scale(original: Function) -> Function:
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if not is_compiling() and scaled is not outputs and getattr(scaled, "grad_fn", None):
            scaled.grad_fn.metadata[NOTE] = SCALED
        return scaled

    return scale


def _tap_scaled_step(original: Function) -> Function:
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not self.is_enabled() or (loop := _watching()) is None:
            return original(self, optimizer, *args, **kwargs)
        before = loop.steps
        result = original(self, optimizer, *args, **kwargs)
        if loop.steps == before:
            guarded(loop, loop.step_skipped, optimizer)
        return result

    return step


def _tap_group_end(original: Function) -> Function:
    def destroy_process_group(group: Any = None) -> Any:
        if group in (None, torch.distributed.group.WORLD) and (loop := _watching()):
            guarded(loop, loop.tell, "group_ends")
        return original(group)

    return destroy_process_group


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_compiling() and (loop := _watching()):
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        guarded(loop, loop.step_begins, optimizer, closure is not None)


def _after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_compiling() and (loop := _watching()):
        guarded(loop, loop.step_ended, optimizer)


def _taps() -> Iterator[tuple[str, Any, str, tuple[Any, ...]]]:
    """What each tap shows, where it goes, and the function and arguments that make it."""
    yield "backward passes", torch.autograd, "backward", (_tap_backward,)
    yield "epochs", DataLoader, "__iter__", (_tap_iter,)
    yield "epochs", private.LOADER_ITERATOR, "__next__", (_tap_next,)
    yield "the order of samples", private.LOADER_ITERATOR, private.NEXT_INDICES, (_tap_indices,)
    yield "scaled losses", torch.amp.GradScaler, "scale", (_tap_scale,)
    yield "skipped steps", torch.amp.GradScaler, "step", (_tap_scaled_step,)
    if torch.distributed.is_available():
        yield "the job's end", torch.distributed, "destroy_process_group", (_tap_group_end,)
    for kernel in private.LOSS_KERNELS:
        yield kernel.name, kernel.owner, kernel.attribute, (_tap_loss, kernel)
    for owner, attribute in private.DROPOUT_KERNELS:
        yield "dropout", owner, attribute, (_tap_dropout,)


@functools.cache  # torch.jit knows a tap by its id, so a tap has to outlive its removal.
def _made(original: Function, make: Function, *args: Any) -> Function:
    tap: Function = make(original, *args)
    private.never_compile(tap)
    private.script_as(tap, original)
    return functools.wraps(original)(tap)


def _restore(owner: Any, attribute: str, tap: Function, own: Function | None) -> None:
    if getattr(owner, attribute) is not tap:  # Someone has wrapped it since. It passes calls on.
        return
    if own is None:
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, own)


def _install() -> None:
    unseen.clear()
    helpers = (_watching, Loop.may_be_evaluating, LoaderPass.note_indices, private.dataset_of)
    for function in (guarded, _before_step, _after_step, _own_loop, RunView.any_in_hook, *helpers):
        private.never_compile(function)
    for shows, owner, attribute, recipe in _taps():
        if (original := getattr(owner, attribute, None)) is None:
            unseen.append(shows)
            continue
        tap = _made(original, *recipe)
        _undo.callback(_restore, owner, attribute, tap, vars(owner).get(attribute))
        setattr(owner, attribute, tap)
    _undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    _undo.callback(register_optimizer_step_post_hook(_after_step).remove)
