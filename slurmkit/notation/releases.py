"""Slurm's releases, and each way in which they differ. No other module compares release numbers."""

from slurmkit.notation import bad_value


class _Quirk:
    """A trait of the releases from `since` up to, but not including, `before`."""

    def __init__(self, since: str = "00.00", before: str = "99.99") -> None:
        self.since, self.before = since, before

    def __get__(self, release: "Release", owner: type) -> bool:
        return release.is_within(self.since, self.before)


class Release(str):
    """A release as year and month, such as "24.11". In this form, releases sort as text."""

    # --overlap shares neither memory nor GPUs, and an overlapping step still keeps later steps waiting.
    overlap_shares_only_cpus = _Quirk(before="22.05")
    # An --exact step reports whole cores, but other steps get the threads that it did not ask for.
    exact_step_shares_cores = _Quirk(before="22.05")
    cpus_per_task_implies_exact = _Quirk(since="22.05")
    cpus_per_gpu_implies_exact = _Quirk(since="23.11")
    # srun reads SRUN_CPUS_PER_TASK instead of the job's SLURM_CPUS_PER_TASK.
    srun_ignores_job_cpus_per_task = _Quirk(since="22.05", before="23.11")
    srun_inherits_ntasks_per_core = _Quirk(since="23.02")
    # In a job with --ntasks-per-gpu, srun refuses the SLURM_TRES_PER_TASK that --cpus-per-task sets. A patch of 25.05
    # mends that.
    srun_refuses_tasks_per_gpu = _Quirk(since="23.11", before="25.05")
    srun_may_refuse_tasks_per_gpu = _Quirk(since="23.11", before="25.11")
    mem_per_gpu_sets_no_limit = _Quirk(before="21.08")
    # Beside these options, given or inherited, --gres=none is ignored or fails the step.
    gres_none_loses_to_gpus = _Quirk(before="22.05")
    gres_none_loses_to_gpus_per_node = _Quirk(before="23.11")
    # A job that is submitted from a --stepmgr job keeps SLURM_STEPMGR, so its sruns ask the wrong node for steps.
    new_job_inherits_stepmgr = _Quirk(since="24.05", before="26.05")
    # A cli_filter sees --gres=gpu:1 as gres:gpu:1, and later as gres/gpu:1.
    gres_has_colon_prefix = _Quirk(since="21.08", before="23.11")
    gres_has_slash_prefix = _Quirk(since="23.11")
    # job_submit.lua can neither set a job's mail, nor tell the user of `scontrol update` anything.
    job_submit_cannot_set_mail = _Quirk(before="21.08")
    update_shows_no_message = _Quirk(before="23.02")
    lua_filter_needs_json_serializer = _Quirk(since="21.08")
    accounting_keeps_submit_line = _Quirk(since="21.08")
    accounting_keeps_failed_node = _Quirk(since="23.02")
    accounting_keeps_output_paths = _Quirk(since="24.05")
    # MaxRSS from jobacct_gather/cgroup was anonymous memory alone before this.
    accounting_may_count_cache = _Quirk(since="23.11")
    # It is the kernel's own peak where the kernel keeps one, and not the greatest sample.
    accounting_keeps_cgroup_peak = _Quirk(since="24.11")
    sacct_drops_128_from_status = _Quirk(before="25.11")
    # `scontrol show job` takes two of the controller's requests.
    showing_a_job_loads_nodes = _Quirk(before="22.05")
    # Later releases end such a job with what looks like signal 53.
    unopened_output_is_exit_status_1 = _Quirk(before="22.05")
    # Before this, a relative Include starts at the directory of the file that it stands in.
    include_starts_at_slurm_conf = _Quirk(since="23.02")

    directives_can_escape_spaces = _Quirk(since="24.05")
    # Even a job's name or a comment on an #SBATCH line starts a new component.
    hetjob_counts_anywhere_in_line = _Quirk(before="22.05")
    mem_per_gpu_needs_gpus = _Quirk(since="21.08")
    cpus_per_gpu_needs_gpus = _Quirk(since="23.02")
    tasks_per_node_implies_one_node = _Quirk(before="23.02")
    nodelist_may_be_longer_than_job = _Quirk(since="23.02")
    makes_output_folder = _Quirk(since="23.02")
    # srun inherits the job's total, also when the job gave only --ntasks-per-node and the step has fewer nodes.
    step_keeps_implied_task_count = _Quirk(before="23.02")

    def is_within(self, since: "str | None", before: "str | None") -> bool:
        return (not since or since <= self) and (not before or self < before)

    def shrinks_safely(self, patch: int) -> bool:
        """Tell whether a job may give up nodes. Earlier controllers can crash after that."""
        return (self, patch) >= ("23.11", 8)

    def quirks(self) -> dict[str, bool]:
        """Return each quirk by name, for the Lua rules and the plugin."""
        return {name: getattr(self, name) for name, value in vars(Release).items() if isinstance(value, _Quirk)}


RELEASES = [Release(name) for name in "20.11 21.08 22.05 23.02 23.11 24.05 24.11 25.05 25.11 26.05".split()]
OLDEST, NEWEST = RELEASES[0], RELEASES[-1]
_PROTOCOL_OF_OLDEST = 36  # the high byte; each release adds one


def parse_release(text: str) -> Release:
    """Read "24.11" or "24.11.5". A release that is newer than ours behaves like the newest."""
    import re  # not at the top, since cpus() loads this module

    match = re.fullmatch(r"(\d\d\.(?:0[1-9]|1[0-2]))([.-][\w.-]*)?", text.strip(), re.A)
    if not match or match[1] < OLDEST:
        raise bad_value(text, f"is not a Slurm release from {OLDEST} on; write it like {NEWEST}")
    return Release(match[1])


def release_of_protocol(version: int) -> Release:
    """Return the nearest release that we know to this version of Slurm's protocol."""
    return RELEASES[min(max((version >> 8) - _PROTOCOL_OF_OLDEST, 0), len(RELEASES) - 1)]
