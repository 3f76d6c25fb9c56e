"""A cluster whose controller runs the policy, for the tests of `enforce`."""

from slurmkit.notation.releases import Release
from tests.cluster import harness

ENABLE = """
printf '%s\\n' CliFilterPlugins=lua JobSubmitPlugins=lua >>/etc/slurm/slurm.conf
printf 'enforce = true\\n' >/etc/slurm/slurmkit.toml
slurmkit policy install
"""
# Put before a command, this gets it past the cli_filter.
NO_FILTER = "SLURM_CONF=/etc/slurm/plain.conf"


def start(version, setup=""):
    return harness.start(version, "wide", f"{setup}\n{ENABLE}")


def install(cluster, settings, **files):
    """Install these settings with `enforce`, and return what `install` printed."""
    for name, text in files.items():
        cluster.write(f"{name}.lua", text)
    path = cluster.write("policy.toml", f"enforce = true\n{settings}")
    plain = "grep -v ^CliFilterPlugins /etc/slurm/slurm.conf >/etc/slurm/plain.conf"
    return cluster.run(f"{plain}; slurmkit policy install --config {path}", user="root")


def parse_record(text):
    return dict(word.partition("=")[::2] for word in text.split())


def said(stderr):
    """The policy's lines, without what Slurm's commands put before those of the controller."""
    return [line[line.index("slurmkit: ") :] for line in stderr.splitlines() if "slurmkit: " in line]


def gres_prefix(version):
    """What a library client must put before gpu:1."""
    release = Release(version)
    return "gres/" if release.gres_has_slash_prefix else "gres:" if release.gres_has_colon_prefix else ""


def build_library_client(cluster):
    """Put submit.c on the cluster's PATH, as `submit`."""
    source = cluster.write("submit.c", (harness.CHECKOUT / "tests/cluster/submit.c").read_text())
    cluster.run(f"cc -o /usr/local/bin/submit {source} -lslurm", user="root")
