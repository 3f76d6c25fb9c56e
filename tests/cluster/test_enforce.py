"""`enforce = true` on real Slurm: what the controller does with the rules, and that they cannot hurt it."""

import json
import re

import pytest

from tests.cluster import enforcing, harness
from tests.cluster.enforcing import NO_FILTER, install, said

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]

SETUP = """
printf '%s\\n' 'PartitionName=gpu Nodes=ALL' 'PartitionName=long Nodes=ALL DefaultTime=2-0 DefMemPerCPU=3000' \\
  ScronParameters=enable >>/etc/slurm/slurm.conf
groupadd staff2; usermod -aG staff2 user2
"""
GPU_NEEDED = """
[[rules]]
name = "gpu_needed"
when = 'partition == "gpu" and gpus == 0'
refuse = "no GPU"
log = true
"""
REFUSAL = "slurmkit: refused: no GPU. [gpu_needed]"
RESTART = """scontrol shutdown slurmctld; while pgrep -x slurmctld >/dev/null; do sleep 0.1; done
slurmctld; until scontrol ping | grep -q UP; do sleep 0.2; done"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with enforcing.start(request.param, SETUP) as cluster:
        enforcing.build_library_client(cluster)
        yield cluster


def held(cluster, options, *, route="", user="user1"):
    """Submit a held job. Returns the policy's lines, and the job's record if Slurm took it."""
    done = cluster.run(f"{route} sbatch -H --parsable -o /dev/null {options} --wrap true", user=user, check=False)
    return said(done.stderr), None if done.returncode else record_of(cluster, done.stdout)


def record_of(cluster, job):
    return enforcing.parse_record(cluster.run(f"scontrol -o show job {job.strip()}").stdout.splitlines()[0])


def update(cluster, record, change, user="user1"):
    return cluster.run(f"scontrol update JobId={record['JobId']} {change}", user=user, check=False)


def log_of(cluster):
    return cluster.run("cat /var/log/slurm/slurmctld.log", user="root").stdout


def findings(cluster):
    printed = cluster.run("slurmkit policy check --json", user="root", check=False).stdout
    return [one["kind"] for one in json.loads(printed)["findings"] if one["kind"] != "can_be_passed"]


def test_a_refusal_holds_by_every_route_and_is_logged(cluster):
    install(cluster, GPU_NEEDED)
    assert held(cluster, "-p gpu") == held(cluster, "-p gpu", route=NO_FILTER) == ([REFUSAL], None)
    for command in ("salloc -p gpu true", "srun -p gpu true", "srun -n1 : -p gpu true"):
        done = cluster.run(f"{NO_FILTER} {command}", check=False, timeout=20)
        assert done.returncode not in (0, 124) and said(done.stderr) == [REFUSAL], command
    assert cluster.run("submit '#!/bin/sh' partition=gpu", check=False).returncode == 1
    cluster.run("submit '#!/bin/sh' partition=long")

    _, record = held(cluster, "")
    assert update(cluster, record, "Partition=gpu").returncode == 1
    assert record_of(cluster, record["JobId"])["Partition"] == "batch"
    log = log_of(cluster)
    assert "rule gpu_needed refused a job of user1: no GPU" in log
    assert f"rule gpu_needed refused an update of job {record['JobId']} of user1: no GPU" in log
    assert findings(cluster) == []


def test_a_refusal_holds_for_scrontab(cluster):
    if cluster.version < "24.11":
        pytest.skip("Debian's packages of this release have no scrontab")
    install(cluster, GPU_NEEDED)
    for partition, count in (("gpu", 0), ("long", 1)):
        table = cluster.write("table", f"#SCRON -p {partition} -J timed\n0 0 1 1 * true\n")
        done = cluster.run(f"scrontab {table}", check=False, timeout=20)
        assert len(cluster.run("squeue -h -n timed").stdout.splitlines()) == count, done
    cluster.run("scrontab -r")


def test_root_a_hold_a_release_and_an_unrelated_update_are_never_refused(cluster):
    install(cluster, "")
    _, old = held(cluster, "-p gpu -t 60")
    install(cluster, f"{GPU_NEEDED}\n[[rules]]\nname = 'closed'\nrefuse = 'closed'")
    cluster.run(f"scontrol update JobId={old['JobId']} StartTime=now+1day")
    cluster.run(f"scontrol release {old['JobId']}; scontrol hold {old['JobId']}")
    assert update(cluster, old, "JobName=renamed").returncode == update(cluster, old, "TimeLimit=5").returncode == 0
    assert update(cluster, old, "TimeLimit=600 Partition=gpu", user="root").returncode == 0
    assert held(cluster, "-p gpu", user="root")[1]["Partition"] == "gpu"
    assert held(cluster, "")[1] is None


def test_a_user_is_told_once_and_no_rule_runs_on_its_own_result(cluster):
    install(
        cluster,
        """rules = [
        { name = "chosen", when = 'given("partition")', refuse = "do not choose" },
        { name = "route", default = { partition = "long" }, warn = "100% of {job_name}" },
        { name = "double", set = { time = "{2 * time_minutes}", job-name = "{user}-{job_name}" } },
        { name = "shell", when = "interactive", default = { comment = "shell" } },
        ]""",
    )
    lines, record = held(cluster, "-t 10 -J %s%d --comment=mine")
    assert (record["TimeLimit"], record["JobName"], record["Comment"]) == ("00:20:00", "user1-%s%d", "mine")
    assert [line.rpartition(" ")[2] for line in lines] == ["[route]", "[route]", "[double]"]
    unfiltered, same = held(cluster, "-t 10 -J %s%d", route=NO_FILTER)
    assert unfiltered == lines and same["TimeLimit"] == "00:20:00" and "Comment" not in same

    show = "sh -c 'squeue -h -j $SLURM_JOB_ID -o \"%l %k\"'"
    for command, expected in (("salloc", "20:00 shell"), ("srun", "20:00 (null)"), ("srun -n1 : -J j", "20:00 (null)")):
        done = cluster.run(f"{command.replace('srun', 'srun -t10 -J j')} -t10 -J j {show}")
        assert expected in done.stdout.splitlines() and "slurmkit" not in done.stdout, command
        assert done.stderr.count("warning: 100% of j. [route]") == 1 + command.count(" : "), command


def test_a_note_that_a_user_makes_up_gets_no_job_past_a_cap(cluster):
    install(cluster, 'rules = [{ name = "cap", when = "time_minutes > 60", set = { time = "60" } }]')
    for note in ("time;time=5;cap;command=sbatch", ";time;;", ";time=%ff;;", ";pty=1,comment,time=1;;", ";;;skip=all"):
        _, record = held(cluster, f"-t 600 --comment='[slurmkit:{note}]'", route=NO_FILTER)
        assert record["TimeLimit"] == "01:00:00" and "Comment" not in record, note


def test_what_the_controller_sets_reaches_the_jobs_steps(cluster):
    install(
        cluster,
        """warnings.cpus_without_ntasks = "off"
        rules = [
        { name = "cpus", when = "cpus_per_task > 4", set = { cpus-per-task = 4 } },
        { name = "memory", when = "memory_gb > 2", set = { mem = "2G" } },
        { name = "gpus", when = "gpus > 1", set = { gpus = 1 } },
        { name = "node", append = { exclude = "n1" } },
        ]""",
    )
    body = "srun sh -c 'echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE $CUDA_VISIBLE_DEVICES $SLURMD_NODENAME'"
    for route in ("", NO_FILTER):
        submit = f'{route} sbatch -W -n1 -c8 --mem-per-cpu=1G --gpus=2 -x n[2-3] -o ~/out --wrap "{body}"'
        done = cluster.run(submit.replace("$", "\\$") + "; cat ~/out")
        assert done.stdout.splitlines()[1:] == ["4 2048 0 n4"], route
        assert done.stderr.count("--mem=2G in place of --mem-per-cpu=1G") == 1


def test_a_count_that_the_controller_lowers_fails_no_step(cluster):
    cases = [  # with the option that the refusal names, or None if the step runs
        ("ntasks = 2", "-N1 -n4", "--ntasks=2"),
        ("ntasks = 2", "-N1 --ntasks-per-node=4", "--ntasks=2"),
        ("cpus-per-task = 2", "-n1 -c8", "--cpus-per-task=2"),
        ("gpus = 1", "-n1 -G2", "--gpus=1"),
        ('gres = "gpu:1"', "-n1 --gres=gpu:2", "--gres=gpu:1"),
        ("nodes = 1", "-N2 --ntasks-per-node=2", None),
        ("nodes = 1", "-N2 --gres=gpu:1 -c2", None),
        ("nodes = 1", "-N2 -n2", None),
        ("ntasks = 4", "-n2", None),
        ('mem = "1G"', "-n1 --mem=4G", None),
        ('mem = "1G"', "-n1 --mem-per-cpu=4G", None),
        ('mem-per-cpu = "1G"', "-n1 --mem-per-cpu=4G", None),
    ]
    rules = (f'[[rules]]\nname = "r{n}"\nwhen = \'job_name == "j{n}"\'\nset.{one[0]}\n' for n, one in enumerate(cases))
    install(cluster, "".join(rules))
    for number, (_, options, allowed) in enumerate(cases):
        for command in (f"srun -J j{number} {options} true", f"salloc -J j{number} {options} srun true"):
            done = cluster.run(f"{NO_FILTER} {command}", check=False, timeout=20)
            assert bool(done.returncode) == bool(allowed), (command, done.stderr)
            assert not allowed or f"Fix: submit it with {allowed} instead. [r{number}]" in done.stderr, command
    assert cluster.run("srun -J j0 -N1 -n4 echo ran").stdout == "ran\n" * 2  # the filter lowers it in srun itself
    assert "submit it with --ntasks=2 instead" in held(cluster, "-n1 : -J j0 -N1 -n4")[0][-1]


@pytest.mark.parametrize("route", ["", NO_FILTER], ids=["filter", "no filter"])
def test_lists_and_partitions_defaults_get_no_job_past_a_rule(cluster, route):
    limits = """
    [[rules]]
    name = "day"
    when = 'partition == "long" and time_minutes > 24 * 60'
    set = { time = "1-0" }
    [[rules]]
    name = "memory"
    when = "memory_gb > 10"
    refuse = "{memory_gb} GB"
    """
    install(cluster, GPU_NEEDED + limits)
    lines, record = held(cluster, "-p gpu,batch", route=route)
    assert lines == ["slurmkit: the site's policy set --partition=batch in place of gpu,batch: no GPU. [gpu_needed]"]
    assert record["Partition"] == "batch" and held(cluster, "-p gpu,gpu,", route=route)[1] is None
    assert held(cluster, "-p long,batch -t 3-0", route=route)[1]["Partition"] == "batch"
    assert held(cluster, "-p long", route=route)[1]["TimeLimit"] == "1-00:00:00"
    record = held(cluster, "-p long -t 3-0 --time-min=2-0 --deadline=now+9days", route=route)[1]
    assert record["TimeLimit"] == record["TimeMin"] == "1-00:00:00"
    assert held(cluster, "--mem=0", route=route) == (["slurmkit: refused: 251.8 GB. [memory]"], None)
    assert held(cluster, "-p long -n1 -c4", route=route) == (["slurmkit: refused: 11.72 GB. [memory]"], None)
    record = held(cluster, "-n1 -c4 --mem=1G", route=route)[1]
    assert (
        update(cluster, record, "MinMemoryCPU=3000").returncode
        == update(cluster, record, "MinMemoryNode=0").returncode
        == 1
    )
    assert update(cluster, record, "MinMemoryCPU=2000").returncode == 0
    assert update(cluster, record, "Partition=gpu,long").returncode == 0
    assert record_of(cluster, record["JobId"])["Partition"] == "long"

    install(
        cluster,
        """values.most = { gpu = 30, batch = 60 }
        rules = [
        { name = "cap", when = 'given("time") and time_minutes > most[partition]', set.time = "{most[partition]}" },
        { name = "days", when = 'partition == "gpu" and time_minutes == 2 * 24 * 60', refuse = "no" },
        { name = "late", when = 'partition == "batch" and job_name == "late"', refuse = "no" },
        ]""",
    )
    record = held(cluster, "-p long,gpu,batch", route=route)[1]  # the first one's default time holds in each
    assert (record["Partition"], record["TimeLimit"]) in [(p, "2-00:00:00") for p in ("long,batch", "batch,long")]
    assert held(cluster, "-p batch,long,gpu -J late", route=route)[1]["Partition"] == "long"
    record = held(cluster, "-p batch,gpu -t 600", route=route)[1]
    assert (record["Partition"], record["TimeLimit"]) == ("batch", "01:00:00")


@pytest.mark.parametrize("route", ["", NO_FILTER], ids=["filter", "no filter"])
def test_slurm_takes_what_is_set_beside_the_users_options(cluster, route):
    cases = {
        "set.time = 60": ("-t 600 --deadline=now+1day", "TimeLimit", "01:00:00"),
        'set.exclude = "n4"': ("-w n1", "ExcNodeList", "n4"),
        "default.nodes = 1": ("-n8", "NumNodes", "1-1"),
        "set.nodes = 2": ("-N3 -G4 -n4", "NumNodes", "2-2"),
        "set.ntasks = 2": ("-n8 --ntasks-per-core=1 -w n1", "NumTasks", "2"),
        'append.exclude = "n4"': ("-x n[1-2]", "ExcNodeList", "n[1-2,4]"),
        'set.mail-user = "a@b"': ("--mail-type=END", "MailUser", "a@b"),
        'append.constraint = "new"': ("-C 'fast*1'", "Features", "fast*1"),
    }
    if cluster.version >= "22.05":
        cases['set.constraint = "new"'] = ("--prefer=fast", "Prefer", "fast&new")
    cluster.run("scontrol update NodeName=n1 AvailableFeatures=fast,new ActiveFeatures=fast,new", user="root")
    rules = (f'[[rules]]\nname = "r{n}"\nwhen = \'job_name == "j{n}"\'\n{action}\n' for n, action in enumerate(cases))
    install(cluster, "".join(rules))
    for number, (options, key, value) in enumerate(cases.values()):
        if not (route and key == "MailUser" and cluster.version == "20.11"):
            assert held(cluster, f"-J j{number} {options}", route=route)[1][key] == value, options


def test_the_filter_works_alone_until_slurm_conf_enables_the_controllers_file(cluster):
    install(cluster, GPU_NEEDED)
    cluster.run("grep -v ^JobSubmitPlugins /etc/slurm/slurm.conf >/etc/slurm/early.conf", user="root")
    logged = log_of(cluster).count("rule gpu_needed refused")
    assert held(cluster, "-p gpu", route="SLURM_CONF=/etc/slurm/early.conf") == ([REFUSAL], None)
    assert log_of(cluster).count("rule gpu_needed refused") == logged


def test_an_update_gets_no_job_past_a_limit_on_time_memory_or_nodes(cluster):
    limits = {"time": "time_minutes > 24 * 60", "memory": "memory_gb > 10", "nodes": "nodes > 2"}
    cluster.run("scontrol create PartitionName=debug Nodes=ALL MaxTime=30", user="root")
    install(
        cluster,
        "".join(
            f'[[rules]]\nname = "{name}"\nwhen = "{when}"\nrefuse = "no"\nlog = true\n' for name, when in limits.items()
        ),
    )
    cases = [
        ("-p debug", "Partition=batch", "time"),
        ("-t5 -n1 -c4", "Partition=long", "memory"),
        ("-t5 -N1 --gres=gpu:1 --mem-per-gpu=8G", "Gres=gpu:2", "memory"),
        *([("-t5", "ReqNodeList=n[1-3]", "nodes")] if cluster.version < "23.02" else []),
    ]
    for options, change, rule in cases:
        record = held(cluster, options)[1]
        assert update(cluster, record, change).returncode == 1, change
        assert f"rule {rule} refused an update of job {record['JobId']} " in log_of(cluster)

    small = "when = 'partition == \"debug\" and array_size > 4', refuse = 'no', unknown = 'refuse'"
    node = "when = 'partition == \"gpu\"', append.constraint = 'new', unknown = 'refuse'"
    install(cluster, f"rules = [{{ name = 'small', {small} }}, {{ name = 'node', {node} }}]")
    if cluster.version >= "22.05":  # the job's record does not show its --prefer
        cluster.run("scontrol update NodeName=n1 AvailableFeatures=fast,new ActiveFeatures=fast,new", user="root")
        record = held(cluster, "-t5 --prefer=fast")[1]
        assert "denied" in update(cluster, record, "Partition=gpu").stderr
        assert "denied" not in update(cluster, record, "Partition=gpu Prefer=fast").stderr
    assert "denied" not in update(cluster, held(cluster, "-t5")[1], "Partition=debug").stderr
    array = held(cluster, "-t5 -a 1-9")[1]["JobId"]
    assert "denied" in update(cluster, {"JobId": f"{array}_[1-6]"}, "Partition=debug").stderr
    assert cluster.run(f"squeue -hr -j {array} -o %P").stdout.split() == ["batch"] * 9


@pytest.mark.parametrize("enforce", [True, False])
def test_what_a_rule_gives_one_component_does_not_reach_the_next(cluster, enforce):
    cpu = 'append = { exclude = "n[1-3]" }, default = { time = "20", nice = 50, comment = "cpu", mem = "1G" }'
    install(cluster, f"""rules = [{{ name = "cpu", when = "gpus == 0", {cpu} }}]""")
    cluster.run("grep -v ^JobSubmitPlugins /etc/slurm/slurm.conf >/etc/slurm/early.conf", user="root")
    route = "" if enforce else "SLURM_CONF=/etc/slurm/early.conf"
    parts = ["-n1 -p long", "-n1 -p long --gres=gpu:1", "-n1 --gres=gpu:1", "-n1 --gres=gpu:1 -t20"]
    script = cluster.write("parts.sh", "#!/bin/sh\n" + "#SBATCH hetjob\n".join(f"#SBATCH {one}\n" for one in parts))
    for command in (f"sbatch -H {script}", f"salloc --no-shell {' : '.join(parts)}"):
        done = cluster.run(f"{route} {command} 2>&1", timeout=60)
        job = re.search(r"(?:job|allocation) (\d+)", done.stdout)[1]
        shown = cluster.run(f"scontrol -o show job {job}; scancel {job}").stdout
        records = sorted(map(enforcing.parse_record, shown.splitlines()), key=lambda one: one["HetJobOffset"])
        assert [(one["ExcNodeList"].replace("(null)", ""), one["Nice"], one.get("Comment", "")) for one in records] == [
            ("n[1-3]", "50", "cpu"),
            *[("", "0", "")] * 3,
        ]
        assert [one["TimeLimit"] for one in records] == ["00:20:00", "2-00:00:00", "UNLIMITED", "00:20:00"]
        assert (records[1].get("MinMemoryNode") == "1G") == ("carries the site's --mem=1G" in done.stdout) != enforce


def test_groups_and_the_rollout_hold_in_the_controller(cluster):
    staff = '[[rules]]\nname = "staff"\nwhen = \'in_group("staff2")\'\naccept = true\n'
    install(cluster, staff + GPU_NEEDED)
    assert [bool(held(cluster, "-p gpu", route=NO_FILTER, user=user)[1]) for user in ("user1", "user2")] == [
        False,
        True,
    ]
    install(cluster, f'{GPU_NEEDED}\n[rollout]\ngroups = ["staff2"]')
    assert [bool(held(cluster, "-p gpu", route=NO_FILTER, user=user)[1]) for user in ("user1", "user2")] == [
        True,
        False,
    ]


def test_a_rule_that_fails_or_never_ends_is_logged_and_keeps_nothing(cluster):
    def rule(name, body):
        return f'local calls = 0\nreturn {{ name = "{name}", level = "refuse", run = function(job) {body} end }}'

    files = {
        "throws": rule("throws", 'if job.job_name:find("bad") then error("boom") end'),
        "loops": rule("loops", 'while job.job_name:find("bad") do pcall(function() while true do end end) end'),
        "meddles": rule("meddles", 'if job.job_name:find("bad") then string.find = nil end'),
        "counts": rule(
            "counts",
            'calls, seen = calls + 1, (seen or 0) + 1 return calls + seen > 2 and job.job_name:find("bad") and "kept"',
        ),
    }
    listed = "".join(f'[[rules]]\nlua = "{name}.lua"\n' for name in files)
    install(cluster, listed + GPU_NEEDED, **files)
    assert all(held(cluster, "-J bad", route=NO_FILTER)[1] for _ in range(3))
    assert held(cluster, "-J bad -p gpu", route=NO_FILTER) == ([REFUSAL], None)
    log = log_of(cluster)
    assert re.search("rule throws failed, and is skipped: .*boom", log)
    assert re.search("rule loops failed, and is skipped: .*it ran for too long", log)


def test_a_new_file_is_loaded_whatever_its_time_stamp(cluster):
    install(cluster, GPU_NEEDED)
    cluster.run(
        "cp -p /etc/slurm/job_submit.lua /tmp/old.lua; touch -d tomorrow /etc/slurm/job_submit.lua", user="root"
    )
    assert held(cluster, "-p gpu", route=NO_FILTER)[1] is None
    install(cluster, "")
    assert held(cluster, "-p gpu", route=NO_FILTER)[1]

    # A configuration manager puts both files back, with their old time stamps.
    cluster.write("policy.toml", f"enforce = true\n{GPU_NEEDED}")
    back = "slurmkit policy render --config policy.toml >/tmp/filter.lua; cp /tmp/filter.lua /etc/slurm/cli_filter.lua"
    cluster.run(f"{back}; cp -p /tmp/old.lua /etc/slurm/job_submit.lua", user="root")
    assert held(cluster, "-p gpu", route=NO_FILTER)[1] and findings(cluster) == ["not_loaded"]
    assert "has now loaded this one" in install(cluster, GPU_NEEDED).stdout
    assert held(cluster, "-p gpu", route=NO_FILTER)[1] is None and findings(cluster) == []


SITES_OWN = """local here = debug.getinfo(1, "S").source:match("^@(.*/)")
local routing = dofile(here .. "routing.lua")
function slurm_job_submit(job) -- a secret
  if job.name == "banned" then slurm.log_user("not you") return slurm.ERROR end
  job.partition = job.partition or routing.partition(job)
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


def test_the_sites_own_script_runs_first_and_the_controller_always_starts(cluster):
    def as_root(script):
        return cluster.run(script, user="root").stdout

    assert "now does nothing" in as_root("slurmkit policy uninstall")
    as_root(RESTART)
    assert held(cluster, "-p gpu")[1]

    own = cluster.write("own.lua", SITES_OWN)
    routing = cluster.write(
        "routing.lua", 'return { partition = function(job) return job.name == "g" and "gpu" or "" end }'
    )
    as_root(f"install -m 600 {own} /etc/slurm/job_submit.lua; cp {routing} /etc/slurm")
    routed = '[[rules]]\nname = "route"\ndefault = { partition = "long" }\n'
    assert "runs the site's own job_submit.lua first" in install(cluster, routed + GPU_NEEDED).stdout
    assert held(cluster, "-J g") == ([REFUSAL], None) and held(cluster, "-J banned")[1] is None
    assert held(cluster, "")[1]["Partition"] == "long"
    assert "secret" not in cluster.run("cat /etc/slurm/*.lua*", check=False).stdout
    assert as_root("slurmkit policy show job_submit.site.lua") == SITES_OWN and findings(cluster) == []
    assert (
        cluster.run("slurmkit policy preview --user user1 -- sbatch -J g x", user="root", check=False).returncode == 1
    )
    assert cluster.run("slurmkit policy check").returncode == 0

    as_root("echo 'function (' >>/etc/slurm/job_submit.site.lua")
    assert "does not load" in cluster.run("slurmkit policy install", user="root", check=False).stderr
    as_root(f"cp {own} /etc/slurm/job_submit.site.lua\n{RESTART}")
    assert held(cluster, "-J g")[1] is None

    off = cluster.write("off.toml", "")
    assert "put the site's own job_submit.lua back" in as_root(f"slurmkit policy install --config {off}")
    assert held(cluster, "-J g")[1]["Partition"] == "gpu" and as_root("cat /etc/slurm/job_submit.lua") == SITES_OWN
    as_root("rm /etc/slurm/job_submit.lua")


def test_the_default_account_and_qos_are_facts(cluster):
    people = """sacctmgr -i add qos urgent; sacctmgr -i add account physics,guests
    sacctmgr -i add user user1 account=guests,physics defaultaccount=guests
    sacctmgr -i add user user2 account=physics qos=urgent defaultqos=urgent"""
    install(cluster, "")
    cluster.run(f"{harness.ACCOUNTING}\n{people}", user="root")
    install(
        cluster,
        """rules = [
        { name = "urgent", when = 'qos == "urgent"', accept = true },
        { name = "guests", when = 'account == "guests"', default = { time = "10" } },
        { name = "others", when = 'qos == "normal"', default = { time = "20" }, unknown = "refuse" },
        ]""",
    )
    cases = [("user1", ""), ("user1", "-A PHYSICS"), ("user1", "-A Guests"), ("user2", ""), ("user1", "-A nobody")]
    limits = [held(cluster, options, user=user)[1]["TimeLimit"] for user, options in cases]
    assert limits == ["00:10:00", "00:20:00", "00:10:00", "UNLIMITED", "00:20:00"]
    assert cluster.run("slurmkit policy preview -- sbatch --wrap true").stdout == "sbatch --time=00:10:00 --wrap true\n"


def test_a_job_that_is_older_than_a_rule_keeps_its_prefer_only_if_its_constraint_meets_the_rule(cluster):
    if cluster.version < "22.05":
        pytest.skip("this release has no --prefer")
    cluster.run("scontrol update NodeName=n1 AvailableFeatures=fast,new ActiveFeatures=fast,new", user="root")
    install(cluster, "")
    meets, lacks = (held(cluster, f"-t5 -p long --prefer=fast {more}")[1] for more in ("-C new", ""))
    node = "when = 'partition != \"batch\"', append.constraint = 'new', unknown = 'refuse'"
    install(cluster, f"rules = [{{ name = 'node', {node} }}]")
    assert "denied" in update(cluster, lacks, "Partition=gpu").stderr
    # Without accounting, Slurm itself may fail a change of partition that the rules have accepted.
    assert "denied" not in update(cluster, meets, "Partition=gpu").stderr
    assert record_of(cluster, meets["JobId"])["Prefer"] == "fast"
