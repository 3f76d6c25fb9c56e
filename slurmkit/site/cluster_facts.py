"""What the rules must know of a cluster, to tell what a job gets for an option that it leaves out.

A filter cannot ask the controller, so `install` asks, and the filter carries the answer as `site.cluster`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from slurmkit.errors import SlurmCommandError
from slurmkit.model.resources import Node, Partition, most_gpus
from slurmkit.notation import whole_number
from slurmkit.notation.times import whole_minutes
from slurmkit.site.config.settings import Settings
from slurmkit.site.users import User
from slurmkit.slurm import sacctmgr
from slurmkit.slurm.conf import SlurmConf


def _those_set(**facts: object) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if value}


def _of_partition(partition: Partition, nodes: Sequence[Node], config: Mapping[str, str]) -> dict[str, Any]:
    own = [node for node in nodes if partition.name in node.partitions]
    return _those_set(
        default_minutes=partition.default_time and whole_minutes(partition.default_time),
        max_minutes=partition.max_time and whole_minutes(partition.max_time),
        mib_per_cpu=partition.default_mib_per_cpu,
        mib_per_node=partition.default_mib_per_node,
        has_gpu_defaults=partition.has_default_for_gpus,
        schedules_memory=partition.schedules_memory(config.get("selecttypeparameters", "")),
        gives_whole_nodes=partition.gives_whole_nodes or config.get("selecttype", "").endswith("linear"),
        most_mib_per_cpu=partition.max_mib_per_cpu or whole_number(config.get("maxmempercpu", "")),
        least_mib=min((min(node.mib, partition.max_mib_per_node or node.mib) for node in own), default=0),
        most_mib=max((node.mib for node in own), default=0),
        most_cpus=max((node.cpus for node in own), default=0),
        most_gpus=most_gpus(own),
        cpus_per_core=max((node.cpus_per_core for node in own), default=0),
    )


def describe(config: Mapping[str, str], partitions: Sequence[Partition], nodes: Sequence[Node]) -> dict[str, Any]:
    """Return `site.cluster`, which lua/implied.lua reads. `config` has the controller's settings."""
    enforced = config.get("accountingstorageenforce", "")
    return _those_set(
        default_partition=next((one.name for one in partitions if one.is_default), None),
        mib_per_cpu=whole_number(config.get("defmempercpu", "")),
        mib_per_node=whole_number(config.get("defmempernode", "")),
        has_gpu_defaults="PerGPU" in config.get("jobdefaults", ""),
        has_no_limits="limits" not in enforced and "safe" not in enforced,
        partitions={one.name: _of_partition(one, nodes, config) for one in partitions},
    )


def _keeps_accounts(conf: SlurmConf) -> bool:
    return "slurmdbd" in conf.value("AccountingStorageType")


def _has_no_sole_qos(conf: SlurmConf) -> bool:
    """Tell whether every job gets a DefaultQOS or "normal". The controller's Lua cannot see any other."""
    with contextlib.suppress(SlurmCommandError):
        choices = sacctmgr.qos_choices() if _keeps_accounts(conf) else []
        return all(one.default or one.without_option == sacctmgr.USUAL_QOS for one in choices)
    return False


def with_cluster_facts(settings: Settings, conf: SlurmConf | None) -> Settings:
    """Add what the controller says now. If it does not answer, the settings keep what they were installed with."""
    with contextlib.suppress(SlurmCommandError):
        if (settings.rules or settings.defaults) and conf and conf.controller_answers:
            controller = conf.controller
            nodes = controller.nodes()
            cluster = describe(controller.config(), controller.partitions(), nodes)
            if settings.enforce and "qos" in settings.facts() and _has_no_sole_qos(conf):
                cluster["has_no_sole_qos"] = True
            return replace(settings, cluster=cluster, node_gpus=most_gpus(nodes) or 0)
    return settings


def with_default_account(user: User, conf: SlurmConf | None) -> User:
    """Add the account and the QOS that the controller would give the user's jobs, as far as they can be told."""
    if not conf or not user.name or not conf.controller_answers:
        return user
    if not _keeps_accounts(conf):
        return user._replace(account="", qos=sacctmgr.USUAL_QOS)
    with contextlib.suppress(SlurmCommandError):
        if account := sacctmgr.default_account(user.name):
            qos = {one.without_option for one in sacctmgr.qos_choices(f"user={user.name}")}
            return user._replace(account=account, qos=qos.pop() if len(qos) == 1 else None)
    return user
