"""The files of one node's dask workers. They are named after a tag, so that another process can delete them."""

from __future__ import annotations

import glob
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SEMAPHORES = Path("/dev/shm")


def new_tag() -> str:
    return f"slurmkit-{os.urandom(5).hex()}"  # macOS allows a semaphore's name 31 characters


def _parent() -> Path:
    import dask

    return Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


def delete_scratch(tag: str) -> None:
    """Delete what a killed program with this tag has left on this node."""
    for folder in _parent().glob(f"{glob.escape(tag)}-*"):
        shutil.rmtree(folder, ignore_errors=True)
    for semaphore in SEMAPHORES.glob(f"sem.{glob.escape(tag)}-*"):
        with suppress(OSError):
            semaphore.unlink()


@contextmanager
def scratch_folder(tag: str) -> Iterator[str]:
    """Yields the workers' folder, in place of that of any earlier program with this tag."""
    delete_scratch(tag)
    # multiprocessing has no public way to name its semaphores. The workers inherit this.
    multiprocessing.current_process()._config["semprefix"] = f"/{tag}"  # type: ignore[attr-defined]
    _parent().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{tag}-", dir=_parent()) as folder:
        yield folder
