"""Hypothesis strategies for cgroup trees: plausible ones, with damage."""

from hypothesis import strategies as st

NAMES = [b"slurm", b"job_7", b"step_0", b"s0PDMANTJATS00", b"a b", b"\xff", b"x:y", b"b\\040"]
CONTENTS = {
    b"cpuset.cpus": [b"0-3,8", b"5", b"", b"3-1", b"0-999999999", b"1,", b"1-2-3"],
    b"cpu.max": [b"max 100000", b"250000 100000", b"50000 100000", b"800000 100000", b"1 0", b"7", b"1 2 3"],
    b"cpu.cfs_quota_us": [b"-1", b"300000", b"150000", b"0"],
    b"cpu.cfs_period_us": [b"100000", b"100000", b"0"],
    b"memory.max": [b"max", b"1048576", b"2097152", b"0", b"9223372036854771712"],
}
CONTENTS |= {b"cpuset.cpus.effective": CONTENTS[b"cpuset.cpus"]}
CONTENTS |= dict.fromkeys((b"memory.high", b"memory.limit_in_bytes"), CONTENTS[b"memory.max"])
noise = st.binary(max_size=12) | st.text("01:/.- \n\0\\", max_size=20).map(str.encode)


def escaped(path):
    return path.replace(b"\\", b"\\134").replace(b" ", b"\\040")


@st.composite
def cgroup_trees(draw):
    """{path: bytes}"""
    files, membership, mounts = {}, [], []
    for controllers in draw(st.lists(st.sampled_from([b"", b"cpuset", b"cpu,cpuacct", b"memory"]), unique=True)):
        names = draw(st.lists(st.sampled_from(NAMES), max_size=3))
        hidden = draw(st.integers(0, len(names))) if draw(st.booleans()) else 0
        mount = draw(st.sampled_from([b"/sys/fs/cgroup/" + controllers, b"/mnt/c g" + controllers])).rstrip(b"/")
        ending = draw(st.sampled_from([b"", b"", b"", b"", b"/", b"/..", b"/" + b"x" * 4100]))
        membership.append(b"1:%s:/%s%s" % (controllers, b"/".join(names), ending))
        kind = b"cgroup cgroup rw," + controllers if controllers else b"cgroup2 cgroup2 rw"
        top = escaped(b"/".join(names[:hidden]))
        mounts.append(b"9 8 0:1 /%s %s rw shared:1 - %s" % (top, escaped(mount), kind))
        for depth in range(hidden, len(names) + 1):
            directory = b"/".join([mount, *names[hidden:depth]])
            files[directory + b"/cgroup.procs"] = b""
            for name, contents in CONTENTS.items():
                content = draw(st.sampled_from([*contents, *contents, None, ...]))
                if content is not None:
                    files[directory + b"/" + name] = draw(noise) if content is ... else content + b"\n"
    for path, lines in ((b"/proc/self/cgroup", membership), (b"/proc/self/mountinfo", mounts)):
        cut = [line[: draw(st.integers(0, len(line)))] for line in lines if draw(st.integers(0, 5)) == 0]
        files[path] = b"\n".join(draw(st.permutations(lines + cut + draw(st.lists(noise, max_size=1)))))
    return {path.decode(errors="surrogateescape"): content for path, content in files.items()}
