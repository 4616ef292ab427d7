"""Training programs that take turns step by step, so that a busy moment hits all of them alike."""

import ctypes
import gc
import multiprocessing
import os
import resource
import sys
import time

import psutil

_LEFT_FREE = 3 << 30


class _Dismissed(BaseException):
    pass


def _give_back_memory():
    """glibc keeps what was freed, and the waiting processes would fill the machine."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _stay_within_memory():
    """So that a program which needs too much fails, and the machine does not."""
    import torch

    if sys.platform == "linux" and not torch.cuda.is_available():
        room = max(psutil.virtual_memory().available - _LEFT_FREE, 0)
        limit = psutil.Process().memory_info().data + room
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def _serve(connection, set_up):
    set_up()
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    began = 0.0

    def after_step(*_):
        nonlocal began
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        connection.send(time.perf_counter() - began)
        if not connection.recv():
            raise _Dismissed
        _stay_within_memory()
        began = time.perf_counter()

    register_optimizer_step_post_hook(after_step)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    while True:
        program, began = connection.recv(), time.perf_counter()
        _stay_within_memory()
        try:
            outcome = f"it ended early, with {program()}"
        except _Dismissed:
            outcome = "dismissed"
        except Exception as error:
            outcome = f"{type(error).__name__}: {' '.join(str(error).split())[:90]}"
        gc.collect()
        _give_back_memory()
        connection.send(outcome)


class Worker:
    """A process that runs one program after another, and pauses after each optimizer step."""

    def __init__(self, set_up):
        self._set_up, self._process = set_up, None
        self._is_running, self.failure = False, None

    def start(self, program):
        """Returns the seconds until the end of its first step, loading included."""
        if self._process is None or not self._process.is_alive():
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._set_up), daemon=True)
            self._process.start()
            theirs.close()
        self._is_running, self.failure = True, None
        return self._answer_to(program)

    def step(self):
        return self._answer_to(True) if self._is_running else None

    def dismiss(self):
        if self._is_running:
            self._answer_to(False)

    def _answer_to(self, message):
        try:
            self._connection.send(message)
            answer = self._connection.recv()
        except (EOFError, OSError):
            answer = "the process died"
            self._process.join()
        if isinstance(answer, str):
            self._is_running, self.failure = False, answer
            return None
        return answer
