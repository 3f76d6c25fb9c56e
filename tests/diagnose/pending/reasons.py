"""Every reason that Slurm 20.11 to 26.05 gives a job. tests/cluster/test_why_reasons.py checks the list."""


def _each(prefix, names):
    return [prefix + name for name in names.split()]


_GROUP = " ".join(
    f"{tres} {tres}Minutes {tres}RunMinutes" for tres in ("BB", "Billing", "Energy", "GRES", "License", "Unknown")
)
_GROUP += " CpuLimit CPUMinutesLimit CPURunMinutesLimit NodeLimit NodeMinutes NodeRunMinutes MemLimit"
_GROUP += " JobsLimit SubmitJobsLimit WallLimit"
_PER_JOB = """BBPerJob BBPerNode BillingMinutesPerJob BillingPerJob BillingPerNode CpuMinutesPerJobLimit CpuPerJobLimit
    CpuPerNode EnergyMinutesPerJob EnergyPerJob EnergyPerNode GRESMinutesPerJob GRESPerJob GRESPerNode
    LicenseMinutesPerJob LicensePerJob NodeMinutesPerJob NodePerJobLimit UnknownMinutesPerJob UnknownPerJob
    UnknownPerNode WallDurationPerJobLimit"""
_TRES = ("BB", "Billing", "Cpu", "Energy", "GRES", "License", "Memory", "Node", "Unknown")

NAMED_LIMITS = [
    *_each("AssocGrp", f"{_GROUP} MemMinutes MemRunMinutes"),
    *_each("QOSGrp", f"{_GROUP} MemoryMinutes MemoryRunMinutes"),
    *_each("AssocMax", f"{_PER_JOB} BBMinutesPerJob JobsLimit MemMinutesPerJob MemPerJob MemPerNode SubmitJobLimit"),
    *_each("QOSMax", f"{_PER_JOB} MemoryMinutesPerJob MemoryPerJob MemoryPerNode"),
    *_each("QOSMax", "BBPerUser BillingPerUser CpuPerUserLimit EnergyPerUser GRESPerUser JobsPerUserLimit"),
    *_each("QOSMax", "LicensePerUser MemoryPerUser NodePerUserLimit SubmitJobPerUserLimit UnknownPerUser"),
    *_each("QOSMin", "BB Billing CpuNotSatisfied Energy GRES License Memory Node Unknown"),
    *(f"Max{tres}{scope}" for tres in _TRES for scope in ("PerAccount", "RunMinsPerAccount", "RunMinsPerUser")),
    *_each("Max", "JobsPerAccount SubmitJobsPerAccount"),
]
PENDING = {
    "limit": [
        *NAMED_LIMITS,
        *_each("Association", "JobLimit ResourceLimit TimeLimit"),
        *_each("QOS", "JobLimit ResourceLimit TimeLimit UsageThreshold"),
        *"AccountingPolicy InvalidAccount InvalidQOS JobArrayTaskLimit MaxPoweredUpNodes".split(),
    ],
    "dependency": ["Dependency", "DependencyNeverSatisfied"],
    "held": [
        *"JobHeldAdmin JobHeldUser JobHoldMaxRequeue".split(),
        "launch failed requeued held",
        "launch failure limit exceeded requeued held",
        "user env retrieval failed requeued held",
        "job requeued in held state",
        "job requeued in special exit state",
    ],
    "partition": [
        *_each("Partition", "Config Down Inactive NodeLimit TimeLimit"),
        *"AccountNotAllowed QOSNotAllowed MaxMemPerLimit".split(),
        "uid 1000 not in group permitted to use this partition (a_b). groups allowed: staff",
        "Job's account not permitted to use this partition (p allows a not b)",
        "Job's QOS not permitted to use this partition (p denies q including q)",
        "Job's account not known, so it can't use this partition (p allows a)",
    ],
    "resources": [
        *"Resources BadConstraints Constraints MpiPortsBusy NvidiaImexChannels PowerNotAvail Prolog Cleaning".split(),
        *_each("BurstBuffer", "Operation Resources StageIn"),
        "burst_buffer/lua: slurm_bb_data_in: no space",
        "No suitable topology unit found for segment",
        "Required nodes lack available resources",
    ],
    "priority": ["Priority", "SchedDefer", "FedJobLock"],
    "unavailable_nodes": [
        *"ReqNodeNotAvail NodeDown FrontEndDown BlockFreeAction BlockMaxError".split(),
        "ReqNodeNotAvail, UnavailableNodes:gpu_[1-2]",
        "ReqNodeNotAvail, May be reserved for other job",
        "ReqNodeNotAvail, Reserved for maintenance",
        "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
    ],
    "reservation": [
        *"Reservation ReservationDeleted ReservationInvalid PowerReserved".split(),
        "Reservation my_course was deleted",
        "Reservation my_course is invalid",
    ],
    "licenses": ["Licenses"],
    "begin_time": ["BeginTime", "DeadLine"],
    "unknown": ["None"],  # the scheduler has not looked at the job, so no user can learn more
}
# These are about a job that has ended: its state, its exit code, and the right kind.
ENDED = {
    "NonZeroExitCode": ("FAILED", "1:0", "exit_code"),
    "RaisedSignal": ("FAILED", "0:11", "signal"),
    "RaisedSignal:53(Real-time signal 19)": ("FAILED", "0:53", "output_path"),
    "OutOfMemory": ("OUT_OF_MEMORY", "0:125", "out_of_memory"),
    "TimeLimit": ("TIMEOUT", "0:15", "time_limit"),
    "InactiveLimit": ("TIMEOUT", "0:0", "time_limit"),
    "DeadLine": ("DEADLINE", "1:0", "time_limit"),
    "NodeDown": ("NODE_FAIL", "0:0", "node_failure"),
    "JobLaunchFailure": ("FAILED", "1:0", "node_failure"),
    "SystemFailure": ("FAILED", "1:0", "node_failure"),
    "Job is at or exceeds QOS q's group wall limit of 5 with 6": ("TIMEOUT", "0:15", "time_limit"),
    "Reservation r, which this job was running under, has ended": ("TIMEOUT", "0:15", "time_limit"),
}
ALL = {*ENDED, *(reason for reasons in PENDING.values() for reason in reasons)}
