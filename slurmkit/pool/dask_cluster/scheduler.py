"""The process that holds the cluster's scheduler. Unlike the pool's, it follows the user's dask configuration."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import signal
import time
from typing import Any

from slurmkit.pool.dask_cluster.job_handlers import JobHandlers
from slurmkit.pool.orphans import when_orphaned
from slurmkit.pool.signals import survive_warning_signals
from slurmkit.pool.transport.dask_setup import Contact, make_scheduler, security_of

CLOSING = "slurmkit-closing"  # the topic on which the nodes hear that they are to close their workers
CLOSE_SECONDS = 8.0
STEALING = "distributed.scheduler.work-stealing-interval"
LATE_HEARTBEAT = "heartbeat from unregistered worker"


async def _close(scheduler: Any) -> None:
    """Workers that lose their scheduler end too, but slowly and with complaints."""
    scheduler.log_event(CLOSING, None)
    deadline = time.monotonic() + CLOSE_SECONDS
    while scheduler.identity()["workers"] and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    # dask logs an error as it stops listening to a worker that came late, or is slow to go. Nothing is lost by now.
    logging.disable(logging.ERROR)
    await scheduler.close()


async def _serve(contact: Contact, ready: int, driver_pid: int, in_jobs: bool) -> None:
    import dask

    dask.config.set({"temporary-directory": contact.folder})
    if in_jobs:  # the first worker to arrive gets every task, and the others would wait for a second to get theirs
        dask.config.set({STEALING: dask.config.get(STEALING, "100ms")})  # distributed has yet to add its own default
    # If the driver is killed, the clean-up process deletes that directory first.
    logging.getLogger("distributed.diskutils").disabled = True
    scheduler = await make_scheduler(contact, security_of(contact))
    if in_jobs:
        JobHandlers(scheduler, contact.folder)
        # A worker that has been retired may send one more.
        logging.getLogger("distributed.scheduler").addFilter(lambda record: LATE_HEARTBEAT not in str(record.msg))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: asyncio.ensure_future(_close(scheduler)))
    when_orphaned(driver_pid, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with open(ready, "wb") as pipe:
        pipe.write(b"\n")
    await scheduler.finished()


def run_scheduler(contact_text: str, ready: str, driver_pid: str, where: str) -> None:
    """Run dask's scheduler. `ready` is a descriptor, to which it writes once it listens."""
    survive_warning_signals(ignore=True)
    asyncio.run(_serve(Contact(*json.loads(contact_text)), int(ready), int(driver_pid), where == "jobs"))
