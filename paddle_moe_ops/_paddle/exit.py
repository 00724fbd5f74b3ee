"""Ends the daemon threads that use our operators, before Python does.

Python ends one by unwinding its stack when it next wants the GIL. Inside any operator of Paddle's, that aborts the
process. A SystemExit, raised between two bytecodes, takes it out safely.
"""

import atexit
import ctypes
import sys
import threading
import time
import traceback

_MOST_SECONDS = 30  # for the calls under way to finish
callers: set[int | None] = set()  # the threads that have run an operator


def _is_in_paddle(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame)) if frame else ()
    return any(module.startswith(("paddle.", "paddle_moe_ops.")) for module in modules)


@atexit.register
def _end_daemon_threads() -> None:
    threads = [thread for thread in threading.enumerate() if thread.daemon and thread.ident in callers]
    for thread in threads:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    deadline = time.monotonic() + _MOST_SECONDS
    while any(map(_is_in_paddle, threads)) and time.monotonic() < deadline:
        time.sleep(0.01)
