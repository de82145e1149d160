"""Looks after the memory of the process that a run lives in. It never imports torch itself."""

import gc
import os
import sys
import traceback


def prefer_huge_pages() -> None:
    """Spares CPU training most of its page faults. Torch reads it at its first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def drop_locals(error: BaseException | None) -> None:
    """Empties a traceback's frames. A notebook keeps its last one, and with it a run's model."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def release_gpu_memory() -> None:
    """Frees the tensors of a run that has ended, so that the next one finds the GPU empty."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
