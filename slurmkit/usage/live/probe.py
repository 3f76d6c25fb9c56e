"""What runs on another node, through srun or ssh. It does not contact the controller.

python -m slurmkit.usage.live.probe NODE once|follow SECONDS
python -m slurmkit.usage.live.probe NODE sruns JOB_ID PID...

NODE is "-" in a step, where Slurm says which node this is.
"""

from __future__ import annotations

import json
import os
import select
import sys
import time

from slurmkit.host import Host
from slurmkit.usage.live.framing import frame
from slurmkit.usage.live.measurements import encode
from slurmkit.usage.live.sruns import read_srun
from slurmkit.usage.live.window import watch


def _viewer_has_gone(seconds: float) -> bool:
    return bool(select.select([0], [], [], seconds)[0]) and not os.read(0, 4096)


def main(node: str, mode: str, *arguments: str) -> None:
    own_step, host = node == "-", Host()
    node = os.environ["SLURMD_NODENAME"] if own_step else node
    if mode == "sruns":
        job_id, *pids = map(int, arguments)
        messages = iter([json.dumps([read_srun(host, pid, job_id, same_host=True) for pid in pids])])
    else:
        stopped = _viewer_has_gone if mode == "follow" else time.sleep
        messages = map(encode, watch(host, float(arguments[0]), stopped, once=mode == "once", own_step=own_step))
    for message in messages:
        sys.stdout.buffer.write(frame(node, message))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
