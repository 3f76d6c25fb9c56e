"""What a process of a distributed program needs to know, and torchrun's variables that say it."""

from slurmkit.context import INDEX_VARIABLE, WORKER_VARIABLE, Place, Variables, here, launch_environment
from slurmkit.context.layout import MPIRUN, SRUN, Layout, find_layout, with_step_above
from slurmkit.context.master import LAST_PORT, LOOPBACK, master_address, master_port, whole_job_id
from slurmkit.context.ranks import RANKS_MARKER, TORCHRUN_VARIABLE, marked_ranks, on_this_node
from slurmkit.notation import whole_number
from slurmkit.notation.devices import count_devices, device_lists
from slurmkit.notation.hostlist import find_in_hostlist
from slurmkit.sizing.gpus import choose_gpu, devices_of_this_node, is_grant_unknown, lack_under_mpirun

TORCHRUNS_PORT = 29500
# By the field of `Ranks`. GROUP_WORLD_SIZE is only read.
VARIABLES = {
    "rank": "RANK",
    "world_size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_world_size": "LOCAL_WORLD_SIZE",
    "node_rank": "GROUP_RANK",
    "nodes": "GROUP_WORLD_SIZE",
    "master_addr": "MASTER_ADDR",
    "master_port": "MASTER_PORT",
}
_LEAST = {"world_size": 1, "local_world_size": 1, "nodes": 1, "master_port": 1}
_ports_given: dict[str, int] = {}  # by launch, since a lone rank's free port would differ from call to call


class Ranks:
    """This process's place among those of a distributed program, and where they meet."""

    # A dataclass would take several times as long to import as the rest of ranks().
    __slots__ = (*VARIABLES, "gpu")
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    nodes: int
    master_addr: str
    master_port: int
    gpu: "int | None"

    def __init__(self, **fields: object) -> None:
        for name in self.__slots__:
            setattr(self, name, fields[name])

    def to_dict(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__slots__}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranks) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(tuple(self.to_dict().values()))

    def __repr__(self) -> str:
        return f"Ranks({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


class Launch:
    """`Ranks`, with where they came from and what may be wrong with them."""

    def __init__(self, place: Place, *, keeps_port: bool = False, sets_devices: bool = False) -> None:
        """`keeps_port` keeps the port that slurmkit has already chosen for this launch.

        `sets_devices` is for a caller that will apply `variables()`, and so can correct what mpirun passed on.
        """
        place = on_this_node(with_step_above(place))
        self.devices = devices_of_this_node(place)
        if self.devices and sets_devices:
            place.own = Variables({**place.own.environ, **self.devices})
        self.place = place
        self.errors: list[str] = []  # the ranks would not meet, or not as one program
        self.remarks: list[str] = []
        self.stale = _inherited_from_torchrun(place)
        self.given = self._read_given()  # by field
        self.layout = layout = self._read_layout()
        worker = "" if layout.launcher else place.own.text(INDEX_VARIABLE)
        self.name = f"{layout.launcher}{worker}:{whole_job_id(place.job)}:{layout.serial}"
        fields = vars(layout).copy()
        fields |= self.given
        if "master_addr" not in fields:
            fields["master_addr"] = master_address(place, layout.master)
        if "master_port" not in fields:
            kept = self._earlier_port() if keeps_port else None
            fields["master_port"] = kept or master_port(place, layout, fields["world_size"])
        is_task = layout.launcher == SRUN and fields["local_rank"] == layout.local_rank and not self.is_torchruns()
        self.ranks = Ranks(**fields, gpu=choose_gpu(place, fields["local_rank"], is_task))
        if not self.is_torchruns():
            self._check()
            self._check_given()
        self._check_gpus()

    def is_torchruns(self) -> bool:
        return TORCHRUN_VARIABLE in self.place.own.environ and not self.stale

    def _read_given(self) -> dict[str, "int | str"]:
        """Read the values that torchrun or the user set."""
        own, given = self.place.own, dict[str, "int | str"]()
        not_given = self.stale or (() if self.is_torchruns() else marked_ranks(own.environ)[1])
        for field, name in VARIABLES.items():
            if name in not_given or not (text := own.text(name)):
                continue
            if field == "master_addr":
                given[field] = text
            elif (number := own.number(name, _LEAST.get(field, 0))) is not None:
                given[field] = number
            else:
                self.errors.append(
                    f"{own.ignored[name].replace('was ignored', 'cannot be used')} Correct it, or unset it"
                )
        return given

    def _read_layout(self) -> Layout:
        try:
            return find_layout(self.place, str(self.given.get("master_addr", "")))
        except ValueError as error:
            layout = Layout(self.place.node(), SRUN)
            layout.doubts["rank"] = f"one of Slurm's lists of nodes is damaged: {error}"
            return layout

    def _earlier_port(self) -> "int | None":
        launch, names = marked_ranks(self.place.own.environ)
        is_ours = launch == self.name and "MASTER_PORT" in names
        return whole_number(self.place.own.text("MASTER_PORT")) if is_ours else _ports_given.get(self.name)

    def _check(self) -> None:
        layout, ranks, given = self.layout, self.ranks, self.given
        fixes = {
            "rank": f"Pass the launcher's variables on, or set {', '.join(VARIABLES.values())} yourself",
            "master_addr": "Set MASTER_ADDR to the node of rank 0",
            "node_rank": "If the program needs the number of its node, set GROUP_RANK",
            "nodes": "If the program needs the number of nodes, set GROUP_WORLD_SIZE",
        }
        for field, why in layout.doubts.items():
            if field not in given:
                (self.remarks if field.startswith("node") else self.errors).append(f"{why}. {fixes[field]}")
        if ranks.master_port > LAST_PORT:
            self.errors.append(f"MASTER_PORT={ranks.master_port} is no port. Give one of at most {LAST_PORT}, or none")
        if ranks.rank >= ranks.world_size:
            self.errors.append(f"rank {ranks.rank} does not fit {ranks.world_size} ranks. Check RANK and WORLD_SIZE")
        elif ranks.rank == 0 and layout.node != layout.master and "master_addr" not in given:
            fix = "Unset RANK" if layout.rank else f"Set MASTER_ADDR={layout.node}"
            self.errors.append(f"rank 0 is on {layout.node}, but the other ranks look for it on {layout.master}. {fix}")

    def _doubt_about_address(self, address: str) -> str:
        layout = self.layout
        if layout.nodes > 1 and (address == "localhost" or address.startswith("127.0.0.")):
            return "which on each node is that node itself"
        try:
            is_a_node = find_in_hostlist(self.place.job.text("SLURM_JOB_NODELIST"), address)[0] is not None
        except ValueError:
            return ""
        is_own_rank_0 = layout.launcher and self.ranks.rank == 0 and address != layout.node
        return f"though rank 0 is on {layout.node}" if is_a_node and is_own_rank_0 else ""

    def _check_given(self) -> None:
        layout, given, address = self.layout, self.given, str(self.given.get("master_addr", ""))
        if address.count(":") == 1 or " " in address:
            self.errors.append(f"MASTER_ADDR={address!a} is no address. Give one name, and any port in MASTER_PORT")
        elif address and (doubt := self._doubt_about_address(address)):
            self.remarks.append(f"kept your MASTER_ADDR={address}, {doubt}. If the ranks do not meet, unset it")
        numbers = ("rank", "world_size", "local_rank", "local_world_size", "node_rank")
        differing = [field for field in numbers if field in given and not {field, "rank"} & layout.doubts.keys()]
        differing = [field for field in differing if layout.launcher and given[field] != getattr(layout, field)]
        at_start = launch_environment(self.place.host, self.place.own) if differing else {}
        for field in differing:
            if not at_start or VARIABLES[field] in at_start:  # if not, a wrapper or the program set it for this rank
                self.remarks.append(
                    f"kept your {VARIABLES[field]}={given[field]}, though {layout.launcher} gave "
                    f"{getattr(layout, field)}. If the job script exports it, every rank has that value; unset it there"
                )

    def _check_gpus(self) -> None:
        place, layout = self.place, self.layout
        for name, own in self.devices.items():
            if place.own.text(name) != own:
                self.errors.append(
                    f"mpirun passed on another node's {name}={place.own.text(name)}, and here the job has {own}. "
                    f"Put `slurmkit exec --distributed --` before the program, or unset {name} before mpirun"
                )
                return
        if is_grant_unknown(place):
            self.remarks.append("no variable says which GPUs the job has, so none is chosen. Pass Slurm's variables on")
        elif layout.launcher == MPIRUN and (left := lack_under_mpirun(place, layout.local_world_size)) is not None:
            (self.remarks if left else self.errors).append(
                f"Slurm bound mpirun's daemon on {layout.node} as one task, which leaves {left} GPUs to "
                f"{layout.local_world_size} ranks. Start them with srun, or ask with --gpus-per-node and no --gpu-bind"
            )
        elif layout.launcher and WORKER_VARIABLE in place.own.environ and self._has_spare_gpus():
            self.remarks.append(
                f"a pool's task has started {layout.launcher}, whose ranks see the GPUs of other tasks too, and may "
                "choose the same. Start them with `srun --exact --gpus=N`, or run the program with no launcher"
            )

    def _has_spare_gpus(self) -> bool:
        lists = device_lists(self.place.own.environ).values()
        return min(map(count_devices, lists), default=0) > self.layout.local_world_size

    def variables(self) -> dict[str, "str | None"]:
        """Return the variables to set. None unsets one."""
        values = self.ranks.to_dict()
        if self.ranks.gpu is not None:  # scripts use LOCAL_RANK as the device's number
            values["local_rank"] = self.ranks.gpu
        ours = {VARIABLES[field]: str(values[field]) for field in VARIABLES if field not in (*self.given, "nodes")}
        marker = ",".join([self.name, *(f"{name}={value}" for name, value in ours.items())])
        return {**dict.fromkeys(self.stale), **self.devices, **ours, RANKS_MARKER: marker}


def _inherited_from_torchrun(place: Place) -> list[str]:
    """List torchrun's variables if they are those of a rank that submitted this job or started this step."""
    environ = place.own.environ
    if TORCHRUN_VARIABLE not in environ:
        return []
    names = [name for name in environ if name.startswith("TORCHELASTIC_")]
    at_start = launch_environment(place.host, place.own)
    if any(at_start.get(name) != environ[name] for name in names):
        return []
    return [*names, *(name for name in VARIABLES.values() if name in environ and at_start.get(name) == environ[name])]


def ranks() -> Ranks:
    """Return this process's rank among those of srun, mpirun or torchrun, its GPU, and where the ranks meet.

    Where no launcher started the process, it is the only rank. If the answer may be wrong, a RuntimeWarning says why.
    """
    try:
        launch = Launch(here(), keeps_port=True)
        found, doubts = launch.ranks, launch.errors + launch.remarks
        if not launch.layout.launcher and found.world_size == 1 and "master_port" not in launch.given:
            _ports_given[launch.name] = found.master_port
    except Exception as error:  # as in cpus()
        found = Ranks(**vars(Layout("")), master_addr=LOOPBACK, master_port=TORCHRUNS_PORT, gpu=None)
        doubts = [f"the ranks could not be read, so this process counts as the only one: {error!r}"]
    for doubt in doubts:
        import warnings

        warnings.warn(doubt, RuntimeWarning, stacklevel=2)
    return found
