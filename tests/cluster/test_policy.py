"""The cli_filter, `side` and `lint`'s idea of blocking, on each Slurm version."""

import json
import re
import shlex

import pytest

from tests.cluster import harness
from tests.lint.linting import findings_of, lint, script
from tests.shapes import NEST

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]

# `hold` stands for a server. `together A -- B` starts A in the background, and says whether B can then start.
PROGRAMS = {
    "hold": '#!/bin/sh\necho "first gpus=$(echo $CUDA_VISIBLE_DEVICES)"; touch /tmp/held-$SLURM_JOB_ID; exec sleep 100',
    "tensorboard": "#!/bin/sh\nexec hold",
    "report": '#!/bin/sh\necho "second gpus=$CUDA_VISIBLE_DEVICES"',
}


def together(first, second):
    """--immediate makes a step that would wait fail instead."""
    return f"""{first} &
        until [[ -e /tmp/held-$SLURM_JOB_ID ]] || ! kill -0 $!; do sleep 0.1; done
        srun --immediate=2 {second} report || echo blocked
        kill $!; wait"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def site(request):
    setup = f"{harness.VM_HARDWARE}\nslurmkit policy install | tail -1 >>/etc/slurm/slurm.conf"
    with harness.start(request.param, "wide", setup, PROGRAMS) as cluster:
        cluster.run("cp /etc/slurm/cli_filter.lua /job/default.lua", user="root")
        yield cluster


@pytest.fixture
def cluster(site):
    yield site
    site.run("cd /etc/slurm; rm -f cli_filter.*; cp /job/default.lua cli_filter.lua", user="root")


def install(cluster, settings):
    cluster.run(f"slurmkit policy install --config {cluster.write('site.toml', settings)}", user="root")


OFF = "export SLURMKIT_POLICY_SKIP=all\n"
ONE_GPU = "sbatch -N1 --gpus-per-node=1 --cpus-per-gpu=6 --mem-per-gpu=1G"


@pytest.mark.parametrize("first", ["hold", "tensorboard"])
def test_two_servers_on_one_gpu(cluster, first):
    body = together(f"srun --resv-ports=1 {first}", "--resv-ports=1")
    assert "blocked" in cluster.job(ONE_GPU, OFF + body)
    printed = cluster.job(ONE_GPU, body)
    if cluster.version == "20.11":
        assert printed.count("`slurmkit side -- COMMAND`") == 1
    else:
        assert "second gpus=0" in printed and "slurmkit" not in printed


def test_side_blocks_no_step_and_gets_no_gpu(cluster):
    printed = cluster.job(ONE_GPU, OFF + together("slurmkit side -- hold", ""))
    assert "first gpus=\n" in printed and "second gpus=0" in printed
    shown = cluster.job(ONE_GPU, OFF + "slurmkit side -- sh -c 'echo $ZE_AFFINITY_MASK; slurmkit gpus'")
    assert shown.split()[-2:] == ["-1", "0"]  # to Intel's runtime, an empty mask means every GPU
    odd = """slurmkit side printf '%s|' 'a b' : '$HOME' -n; slurmkit side -- sh -c 'exit 3' 2>/dev/null; echo $?"""
    assert cluster.job("sbatch -N2 -n4 --mem=100", odd) == "a b|:|$HOME|-n|3\n"


@pytest.mark.parametrize("memory", ["--mem=400", "--mem-per-cpu=100"])
def test_overlapping_steps_do_not_want_for_memory(cluster, memory):
    """From 22.05 a helper may also come second, after a step that holds everything."""
    first = "--resv-ports=1" if cluster.version == "20.11" else ""
    assert "second gpus" in cluster.job(f"sbatch -n1 {memory}", together(f"srun {first} hold", "--resv-ports=1"))


def test_the_helper_example(cluster):
    example = "/job/examples/with_helper.sbatch"
    options = re.search(r"#SBATCH (.*)", (harness.CHECKOUT / "examples/with_helper.sbatch").read_text())[1]
    assert "1" in cluster.job(f"sbatch {options}", f"bash {example}").splitlines()


def test_a_helper_can_be_told_to_clean_up(cluster):
    helper = "sh -c 'trap \"echo cleaned up; exit\" TERM; touch /tmp/up-$SLURM_JOB_ID; sleep 60 & wait'"
    signal = "kill $!" if cluster.version == "20.11" else "scancel --signal=TERM $SLURM_JOB_ID.0"
    body = f"slurmkit side -- {helper} &\nuntil [[ -e /tmp/up-$SLURM_JOB_ID ]]; do sleep 0.1; done; {signal}; wait"
    assert "cleaned up" in cluster.job("sbatch", body)


def test_an_srun_inside_a_shell_step_does_not_wait_for_it(cluster):
    in_a_terminal = "python -c 'import pty, sys; pty.spawn(sys.argv[1:])'"
    shell = f"{in_a_terminal} srun --pty bash -c 'srun --immediate=2 report || echo blocked'"
    assert "blocked" in cluster.job("sbatch -n1 --gres=gpu:1", OFF + shell)
    assert "second gpus" in cluster.job(
        "sbatch -n1" if cluster.version == "20.11" else "sbatch -n1 --gres=gpu:1", shell
    )
    if cluster.version != "20.11":
        assert "second gpus=0" in cluster.job("sbatch -n1 --gres=gpu:1", "srun bash -c 'srun --immediate=2 report'")


SHOW = "sh -c 'echo $SLURM_PROCID $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES $(ulimit -m)'"
NESTED = f"{NEST} -n1 --wrap " + shlex.quote("bash -c " + shlex.quote(together("srun hold", "")))
UNCHANGED = {
    "exclusive": ("sbatch -N1 -n4", f"srun --exclusive --resv-ports=1 -n1 {SHOW}", "^0 2"),
    "bare steps run in turn": ("sbatch -n1 -c4", together("srun hold", ""), "blocked"),
    "in a job from a step too": ("sbatch -n1", f"srun {NESTED}", "blocked"),
    "a farm": ("sbatch -N1 -n2 -c2", together("srun --exact -n1 hold", "--exact -n1"), "^second"),
    "a farm in one task": ("sbatch -n1 -c8", f"srun --exact -n1 {SHOW}", "^0"),
    "a GPU step": ("sbatch -n1 --gres=gpu:2", f"srun {SHOW} --logger tensorboard", "0,1"),
    "heterogeneous": ("sbatch -n1 -c2 : -n1 -c6", f"srun --het-group=0,1 {SHOW}", "1 6"),
    "salloc": ("salloc -n1 --mem-per-cpu=150", f"srun --interactive -E srun {SHOW}", "^0 2"),
    "a whole node": ("sbatch --exclusive -c2", f"srun {SHOW}", "^0"),
}


@pytest.mark.parametrize(("submission", "body", "expected"), UNCHANGED.values(), ids=UNCHANGED)
def test_the_default_policy_changes_nothing_else(cluster, submission, body, expected):
    def results(prefix):
        lines = cluster.job(submission, prefix + body).splitlines()
        return sorted(line for line in lines if re.match(r"\d|first|second|blocked", line))

    with_policy = results("")
    assert with_policy == results(OFF) and re.search(expected, "\n".join(with_policy), re.M)


def test_warnings_go_to_stderr_and_can_refuse(cluster):
    submit = "sbatch --parsable -o /dev/null -c2 --wrap true"
    done = cluster.run(submit)
    assert done.stdout.strip().isdigit() and re.fullmatch(r"slurmkit: warning: -c 2 .*Fix: .*\n", done.stderr)
    install(cluster, 'warnings.cpus_without_ntasks = "refuse"')
    done = cluster.run(submit, check=False)
    assert done.returncode and not done.stdout and "slurmkit: refused" in done.stderr
    assert not cluster.run(f"SLURMKIT_POLICY_SKIP=cpus_without_ntasks {submit}").stderr


def test_the_other_warnings(cluster):
    child = "sbatch -Q -o /dev/null -n1 --mem-per-cpu=10 --wrap true"
    body = f'{child}; (eval "$(slurmkit env --clean)"; {child}); srun --gres=none true'
    rules = re.findall(r"\[(\w+)\]$", cluster.job(ONE_GPU, body), re.M)
    assert rules == ["mem_per_gpu"] * (cluster.version == "20.11") + ["inherited_variables", "gres_none_with_gpus"]


STEP_MANAGER = (
    "echo PrologFlags=Contain >>/etc/slurm/slurm.conf; slurmkit policy install | tail -1 >>/etc/slurm/slurm.conf"
)


@pytest.mark.parametrize(("version", "fails"), [("24.11", True), ("26.05", False)])
def test_an_inherited_step_manager_is_warned_of_exactly_where_it_fails_steps(version, fails):
    child = f"{NEST} -w n2 -n1 --wrap 'timeout 20 srun echo child ran'"
    with harness.start(version, "wide", STEP_MANAGER) as cluster:
        printed = cluster.job("sbatch --stepmgr -w n1 -n1", f"{child}; sleep 3")
        assert ("inherits SLURM_STEPMGR" in printed, "child ran" in printed) == (fails, not fails), printed
        cleaned = cluster.job("sbatch --stepmgr -w n1 -n1", f'eval "$(slurmkit env --clean)"; {child}')
        assert "slurmkit:" not in cleaned and "child ran" in cleaned


GPU_REQUESTS = ["--gres=gpu:1", "--gpus=1", "--gpus-per-node=1", "--gpus-per-task=1"]
GPU_REQUESTS += [f"--gres=gpu:1 {other}" for other in ("--cpus-per-gpu=2", "--mem-per-gpu=200", "--ntasks-per-gpu=1")]


def test_gres_none_never_fails_a_step_and_drops_gpus_when_it_says_so(cluster):
    install(cluster, 'helpers = ["printenv"]')
    dropped = []
    for request in GPU_REQUESTS:
        printed = cluster.job(f"sbatch -n1 {request}", "srun printenv || echo failed")
        dropped.append("runs without GPUs" in printed)
        assert "failed" not in printed and ("SLURM_STEP_GPUS=" not in printed) is dropped[-1], request
    assert sum(dropped) == {"20.11": 1, "22.05": 3}.get(cluster.version, 4)


def test_the_other_modes(cluster):
    def second_starts(first, second):
        return "second gpus" in cluster.job("sbatch -N1 -n2", together(f"srun {first} hold", second))

    install(cluster, 'overlap = "whole-job"\ngres_none = "unrequested"')
    assert second_starts("", "") and not second_starts("-n1", "-n1")
    ids = cluster.job("sbatch -n1 --gres=gpu:1", "for o in '' --gres=gpu:1; do srun $o printenv SLURM_STEP_GPUS; done")
    assert re.findall(r"^(0$|slurmkit: this step runs without)", ids, re.M) == ["slurmkit: this step runs without", "0"]
    install(cluster, 'overlap = "all"')
    assert second_starts("-n1", "-n1")
    install(cluster, 'overlap = "off"')
    assert not second_starts("--resv-ports=1", "--resv-ports=1")


def test_cpus_per_task_reaches_steps_that_have_room(cluster):
    body = "srun -n1 printenv SLURM_CPUS_ON_NODE"
    held = [cluster.job("sbatch -N1 -n2 -c4", prefix + body).strip() for prefix in (OFF, "")]
    assert held == {"20.11": ["8", "8"], "22.05": ["8", "4"]}.get(cluster.version, ["4", "4"])
    if cluster.version == "22.05":
        assert cluster.job("sbatch -n1 -c8", "srun -n4 echo x") == "x\n" * 4


def test_site_defaults_yield_to_the_user_and_stay_text(cluster):
    comment = '"]] .. os.exit(1) --é\\'
    example = (harness.CHECKOUT / "examples/slurmkit.toml").read_text()
    defaults = f'options = {{ time = "4:00:00", mem-per-cpu = "200M", comment = {json.dumps(comment)} }}'
    install(cluster, f"{example}\n[[defaults]]\n{defaults}")
    show = "squeue -h -j $(sbatch -H --parsable {} --wrap true) -o '%l %m %k'; scancel -u user1"
    assert cluster.run(show.format("")).stdout == f"4:00:00 200M {comment}\n"
    assert cluster.run(show.format("-t5 --mem=50 --comment=mine")).stdout == "5:00 50M mine\n"


@pytest.mark.parametrize("example", ["slurmkit.toml", "policies/university.toml"])
def test_an_example_takes_nothing_from_a_job_and_sends_it_no_signal(cluster, example):
    show = "squeue -h -j $(sbatch -H --parsable -p batch {} --wrap true) -o '%l %m'; scancel -u user1"
    show = show.format("-t3" if "university" in example else "")
    before = cluster.run(show).stdout
    cluster.run(f"slurmkit policy install --force --config examples/{example}", user="root")
    assert cluster.run(show).stdout == before
    assert "signal" not in cluster.run("SLURMKIT_POLICY_DEBUG=1 sbatch --test-only -p batch -t1 --wrap true").stderr


def test_a_user_who_is_not_in_passwd_cannot_choose_a_name(cluster):
    install(cluster, """rules = [{ name = "who", warn = "you are {user}" }]""")
    ask = "setpriv --reuid=4321 --regid=4321 --clear-groups env USER=root LOGNAME=root sbatch --test-only --wrap true"
    assert "you are ?" in cluster.run(ask, user="root", check=False).stderr
    # This stands in for LDAP, which only the C library can ask.
    cluster.run("cp /usr/bin/id /tmp/id; printf '#!/bin/sh\\necho remote' >/usr/bin/id", user="root")
    try:
        assert "you are remote" in cluster.run(ask, user="root", check=False).stderr
    finally:
        cluster.run("cp /tmp/id /usr/bin/id", user="root")


SITE_FILTER = """
function slurm_cli_setup_defaults(options) options.comment = "site" return slurm.SUCCESS end
function slurm_cli_pre_submit(options) {} return slurm.SUCCESS end
function slurm_cli_post_submit() return slurm.SUCCESS end
"""


@pytest.mark.parametrize(
    ("source", "comment", "remark"),
    [
        (SITE_FILTER.format(""), "site", ""),
        (SITE_FILTER.format("error('boom')"), "site", "own filter failed"),
        ('require "absent"', "(null)", "own filter did not load"),
        (SITE_FILTER.format("") + 'return os.execute("true") and slurm.ERROR', "(null)", "own filter did not load"),
    ],
    ids=["works", "throws", "does not load", "returns an error"],
)
def test_the_sites_filter_is_chained_and_cannot_block_by_accident(cluster, source, comment, remark):
    cluster.run(
        f"cp {cluster.write('site.lua', source)} /etc/slurm/cli_filter.lua; slurmkit policy install", user="root"
    )
    done = cluster.run("squeue -h -j $(sbatch -H --parsable -c2 --wrap true) -o %k; scancel -u user1")
    assert done.stdout == f"{comment}\n" and remark in done.stderr and "[cpus_without_ntasks]" in done.stderr


def test_a_rule_that_throws_blocks_nothing(cluster):
    cluster.run("sed -i 's/local cpus = job:get/local cpus = nothing:get/' /etc/slurm/cli_filter.lua", user="root")
    done = cluster.run("salloc hostname")
    assert done.stdout and "rule cpus_without_ntasks failed" in done.stderr
    assert "fails in Lua" in cluster.run("slurmkit policy check", check=False).stdout


def test_uninstalling_blocks_nothing(cluster):
    assert "enabled and up to date" in cluster.run("slurmkit policy check").stdout
    cluster.run("slurmkit policy uninstall", user="root")
    assert not cluster.run("sbatch -o /dev/null -c2 --wrap true").stderr


def test_preview_says_what_slurm_does(cluster):
    install(cluster, 'overlap = "whole-job"')
    lines = ["true", "-n1 true", "--mem=100 true", "--resv-ports --exclusive true", "--gres=none true", "htop -n1"]
    body = "".join(f"srun {line} 2>&1 | grep ^slurmkit; " for line in lines)
    previews = "".join(f"slurmkit policy preview -- srun {line} 2>&1 >/dev/null; " for line in lines)
    printed = cluster.job(
        "sbatch -N1 -n2 -c2 --mem=1G --gpus=1", f"export SLURMKIT_POLICY_DEBUG=1; {body} echo ===; {previews}"
    )
    real, previewed = printed.split("===\n")
    assert real == previewed and "set --overlap" in real


@pytest.mark.parametrize(
    ("job", "first", "second"),
    [
        ("-N1 -n2 -c2 --mem=400", "--overlap", "--overlap"),
        ("-N1 -n2 -c2 --mem=400", "-n1 --exact", "-n1 --exact"),
        ("-N1 -n2 -c2 --mem=400", "-n1 --mem=100", "-n1 --mem=100"),
        ("-N1 -n2 -c2 --gres=gpu:2", "-n1 --exact", "-n1 --exact"),
        ("-N1 -n2 -c2 --gres=gpu:2", "-n1 --exact --gres=gpu:1", "-n1 --exact --gres=gpu:1"),
        ("-N1 -n2 --mem-per-cpu=100", "", "--overlap"),
        ("-N1 -n2 --gres=gpu:2 --mem=100", "", "--overlap"),
        ("-N2 -n2", "-N1 -n1", "-N1 -n1"),
        ("-N1 --exclusive", "-n2 --exact --mem=100", "-n2 --exact --mem=100"),
    ],
)
def test_lint_knows_which_steps_block(cluster, job, first, second):
    blocked = "blocked" in cluster.job(f"sbatch {job}", OFF + together(f"srun {first} hold", second))
    assert lint(script(job, f"srun {first} a &\nsrun {second} b"), cluster.version) == [(4, "blocked_step")] * blocked


@pytest.mark.parametrize("job", ["-N1 -n2", "-N1 -n2 --mem=400", "-N1 -n2 --mem-per-cpu=100"])
@pytest.mark.parametrize("second", ["", "--exclusive"])
def test_a_step_starts_after_lints_fix(cluster, job, second):
    (finding,) = findings_of(script(job, f"srun a &\nsrun {second} b"), cluster.version)
    flags, replaced = re.match(r"add (.*?) to it(?: in place of ([-\w]+))?", finding.fix).groups("")
    printed = cluster.job(f"sbatch {job}", OFF + together("srun hold", f"{second.replace(replaced, '')} {flags}"))
    assert "second gpus" in printed


def test_lint_says_when_a_step_will_fail_instead_of_waiting(cluster):
    job = "-N1 -n2 --mem-per-cpu=100"
    printed = cluster.job(f"sbatch {job}", OFF + together("srun hold", "--overlap"))
    (finding,) = findings_of(script(job, "srun a &\nsrun --overlap b"), cluster.version)
    assert ("fails beside" in finding.message) == ("Memory required by task is not available" in printed)


def test_lint_runs_here_and_agrees_with_sbatch_on_line_ends(cluster):
    for rule, text in (("crlf", r"#!/bin/sh\r\ntrue\r\n"), ("bom", r"\xef\xbb\xbf#!/bin/sh\ntrue\n")):
        done = cluster.run(f"printf '{text}' >/tmp/job; ! sbatch /tmp/job && ! slurmkit lint /tmp/job")
        assert f"[{rule}]" in done.stdout
