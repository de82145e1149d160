"""Looks after the memory of the process that a run lives in. It never imports torch itself."""

import ctypes
import gc
import os
import sys
import traceback
from contextlib import suppress

_HOLD_MODELS = ("xdapo", "torch", "transformers", "peft", "asyncio", "contextlib")


def prefer_huge_pages() -> None:
    """Spares CPU training most of its page faults. Torch reads it at its first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def release_freed_memory() -> None:
    """Has glibc return the gaps in its heap, which it keeps and often cannot use again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def drop_locals(error: BaseException | None) -> None:
    """Empties a traceback's frames, but for the user's own, which they may want to debug.

    A notebook keeps its last traceback, and with it would keep a run's model.
    """
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").partition(".")[0] in _HOLD_MODELS:
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


def release_gpu_memory() -> None:
    """Frees the tensors of a run that has ended, so that the next one finds the GPU empty."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
