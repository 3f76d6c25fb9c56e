"""Having the main thread call a function, since Python lets no other thread set up signals."""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_calls: deque[Callable[[], None]] = deque()


def _call_next(_argument: object) -> int:
    with suppress(Exception):  # it would be raised in whatever the main thread is doing
        _calls.popleft()()
    return 0


_CALL_NEXT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_call_next)


def _wake_from_lock(thread_id: int) -> None:
    """A wait for a lock, as in `join`, makes the pending calls if a signal interrupts it. Other waits do not."""
    frame = sys._current_frames().get(thread_id)
    if not frame or frame.f_globals is not vars(threading) or not hasattr(signal, "SIGRTMAX"):
        return
    libc, number = ctypes.CDLL(None), int(signal.SIGRTMAX)
    if signal.getsignal(number) == signal.SIG_DFL:
        libc.signal(number, libc.getpid)  # a handler that does nothing
        libc.siginterrupt(number, 1)
        signal.pthread_kill(thread_id, number)


def call_in_main_thread(function: Callable[[], None]) -> None:
    """From another thread this returns at once, and the call is made when the main thread next runs Python code."""
    main = threading.main_thread()
    if threading.current_thread() is main:
        function()
    elif main.ident and hasattr(ctypes, "pythonapi"):
        _calls.append(function)
        ctypes.pythonapi.Py_AddPendingCall(_CALL_NEXT, None)
        _wake_from_lock(main.ident)
