"""The files to which Slurm sends a batch job's output, and keeping them across a requeue.

Slurm empties them as the next run starts, unless the job or the site has them appended to. The controller does not
tell which, and a running job cannot change it. So one run copies each file, and the next puts the copy back.
"""

from __future__ import annotations

import glob
import logging
import mmap
import os
from contextlib import suppress
from pathlib import Path

from slurmkit.escaping import printable
from slurmkit.model.job import Job
from slurmkit.notation.file_patterns import expand_file_pattern
from slurmkit.notation.job_ids import NO_TASK

MOST_BYTES = 1 << 30  # of one file
_PIECE_BYTES = 1 << 20

logger = logging.getLogger("slurmkit")


def output_paths(job: Job) -> list[str]:
    """The files of its stderr and stdout. Accounting keeps the patterns, and older scontrol expands only some."""
    values = {
        "A": job.leading_id,
        "a": NO_TASK if job.array_task_id is None else job.array_task_id,
        "j": job.job_id,
        "J": job.job_id,
        "N": job.nodes[0] if job.nodes else "",
        "n": 0,
        "s": "batch",
        "t": 0,
        "u": job.user,
        "x": job.name,
    }
    stdout, paths = job.output_path or ("slurm-%A_%a.out" if job.array_job_id else "slurm-%j.out"), []
    for pattern in filter(None, (job.error_path, stdout)):
        as_given = os.path.join(job.directory, pattern)
        expanded = os.path.join(job.directory, expand_file_pattern(pattern, values))
        paths.append(as_given if os.path.exists(as_given) else expanded)
    return list(dict.fromkeys(paths))


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _extend_copy(path: str, copy: str) -> None:
    """Add what the copy lacks. Several processes may do so at once."""
    with (
        open(path, "rb") as source,
        open(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as target,
    ):
        offset = source.seek(os.fstat(target.fileno()).st_size)
        while piece := source.read(min(_PIECE_BYTES, MOST_BYTES - offset)):
            _write_at(target.fileno(), piece, offset)
            offset += len(piece)
        if source.read(1):
            raise OSError(0, f"only its first {MOST_BYTES >> 20} MiB are copied")


def _put_in_front(copy: str, path: str) -> None:
    """Make the file start with the copy, unless it does. Others may append to it meanwhile, as Slurm has them do."""
    if not os.path.getsize(copy):
        return
    with open(copy, "rb") as kept, mmap.mmap(kept.fileno(), 0, prot=mmap.PROT_READ) as old, open(path, "r+b") as file:
        starts = range(0, len(old), _PIECE_BYTES)
        if all(file.read(len(piece := old[start : start + _PIECE_BYTES])) == piece for start in starts):
            return
        # One append makes the room, so whatever others write lands before or after it.
        with open(path, "ab", buffering=0) as end:
            if end.write(old) != len(old):
                raise OSError(0, "there is no room for it")
            new_bytes = end.tell() - len(old)
        for start in reversed(range(0, new_bytes, _PIECE_BYTES)):
            piece = os.pread(file.fileno(), min(_PIECE_BYTES, new_bytes - start), start)
            _write_at(file.fileno(), piece, len(old) + start)
        for start in starts:
            _write_at(file.fileno(), old[start : start + _PIECE_BYTES], start)


class JobOutput:
    """The output files of this run of a job. What cannot be done to one is a warning, once, and never an error."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._paths = [path for path in output_paths(job) if os.path.isfile(path)] if job.is_batch else []
        self._copied_bytes: dict[str, int] = {}
        self._failed: set[str] = set()

    def _stem(self, path: str) -> str:
        return f"{path}.job{self._job.job_id}.run"

    def _copy_of(self, path: str) -> str:
        return f"{self._stem(path)}{self._job.restarts + 1}"

    def _earlier_copies(self, path: str) -> list[str]:
        """List them, latest first."""
        stem = self._stem(path)
        runs = [name.removeprefix(stem) for name in glob.glob(f"{glob.escape(stem)}*")]
        numbers = sorted((int(run) for run in runs if run.isdecimal()), reverse=True)
        return [f"{stem}{number}" for number in numbers if number <= self._job.restarts]

    def put_back(self, node: str) -> None:
        """Put the earlier runs' output at the start of each file. `node` is the one that this process is on."""
        # Appends from two machines are not atomic on NFS.
        for path in self._paths if self._job.restarts and node == self._job.batch_host else ():
            for copy in self._earlier_copies(path):
                claimed = f"{copy}.old"
                try:
                    if os.lstat(copy).st_uid != os.getuid():
                        continue
                    os.rename(copy, claimed)
                    _put_in_front(claimed, path)
                    os.unlink(claimed)
                except FileNotFoundError:
                    return  # another process of the job is doing this
                except OSError as error:
                    where = printable(claimed if os.path.exists(claimed) else copy)
                    logger.warning(f"the job's earlier output stays in {where}: {error.strerror}")

    def copy(self) -> None:
        """Bring this run's copies up to date."""
        for path in set(self._paths) - self._failed:
            try:
                if (size := os.path.getsize(path)) != self._copied_bytes.get(path, 0):
                    _extend_copy(path, self._copy_of(path))
                    self._copied_bytes[path] = size
            except OSError as error:
                self._failed.add(path)
                logger.warning(
                    f"a requeue may lose what is in {printable(path)}: {error.strerror}. "
                    "Submit the job with --open-mode=append"
                )

    def delete_copies(self) -> None:
        for path in self._paths:
            with suppress(OSError):
                Path(self._copy_of(path)).unlink()
