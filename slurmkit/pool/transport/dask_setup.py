"""dask as the pool's own processes use it. The driver never imports it, so a user's own dask is left alone."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slurmkit.pool.transport.keys import KEY_FILE

# An agent publishes on these two topics, and subscribes to the one that has its own name.
JOINING, TO_DRIVER = "slurmkit-joining", "slurmkit-to-driver"
NOWHERE = "127.0.0.1:0"  # for an HTTP server, in the moment before it is closed

_SETTINGS = {
    "admin.low-level-log-length": 0,  # or the scheduler would keep the last 1000 messages of each topic
    "admin.system-monitor.disk": False,
    "admin.system-monitor.gil.enabled": False,
    "admin.system-monitor.interval": "1h",
    "admin.tick.cycle": "1h",
    "admin.tick.interval": "1h",
    "admin.tick.limit": "1000h",
    "client.heartbeat": "1h",  # the driver keeps that time itself, as it knows when Slurm has suspended a job
    "client.scheduler-info-interval": "1h",
    "comm.require-encryption": True,
    "comm.timeouts.tcp": "120s",  # the kernel answers for a suspended process, but not for a machine that is down
    "diagnostics.nvml": False,
    "scheduler.active-memory-manager.start": False,
    "scheduler.http.routes": [],
    "scheduler.work-stealing": False,
    "scheduler.worker-ttl": None,
    "worker.profile.enabled": False,
    "worker.use-file-locking": False,  # of its scratch directory, which is ours alone and may be on Lustre
}
# dask imports these if it finds them, which takes time and a job's memory.
_UNUSED = ("bokeh", "numpy", "pandas", "pyarrow", "scipy")


class Contact(NamedTuple):
    """How to reach the pool's scheduler."""

    address: str
    port: int
    folder: str
    connect_seconds: float
    silence_seconds: float

    @property
    def url(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"tls://{host}:{self.port}"

    def describe_unreachable(self, error: object) -> str:
        return (
            f"Cannot reach the driver at {self.address}, port {self.port}: {error}. "
            "Pass address= with one of its addresses that this node can reach, and check for a firewall."
        )


def load_dask(contact: Contact) -> Any:
    """Import dask with none of the user's configuration, and return its `Security`. This changes the environment."""
    for name in [name for name in os.environ if name.startswith("DASK_")]:
        del os.environ[name]
    nowhere = os.path.join(contact.folder, "no-configuration")
    os.environ.update(HOME=nowhere, DASK_ROOT_CONFIG=nowhere)
    sys.modules.update(dict.fromkeys(name for name in _UNUSED if name not in sys.modules))  # type: ignore[arg-type]

    import dask

    dask.config.refresh(paths=[], env={})
    dask.config.set({f"distributed.{key}": value for key, value in _SETTINGS.items()})
    dask.config.set({"distributed.comm.timeouts.connect": contact.connect_seconds})
    dask.config.set({"logging": {"distributed": "critical"}, "temporary-directory": contact.folder})
    return security_of(contact)


def security_of(contact: Contact) -> Any:
    from slurmkit.pool.transport.security import make_security

    return make_security(str(Path(contact.folder, KEY_FILE)))


def close_http_server(server: Any) -> None:
    """A scheduler's or worker's. It listens even when the dashboard is turned off, and would answer any user."""
    server.services.pop("dashboard").stop()


def make_scheduler(contact: Contact, security: Any, plugins: Sequence[Any] = ()) -> Any:
    """Make dask's scheduler, which starts when it is awaited."""
    from distributed import Scheduler

    scheduler = Scheduler(
        host=contact.url, security=security, dashboard=False, dashboard_address=NOWHERE, plugins=plugins
    )
    close_http_server(scheduler)
    return scheduler
