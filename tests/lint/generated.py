"""Job scripts with generated and mutated directives, for every option that sbatch has in any release."""

import random
import re

from slurmkit.notation.options import options_of
from slurmkit.notation.releases import RELEASES

COUNT = "1 2 3 4 8 0 -1 02 +2 1.5 2x 1k one 2-4 1,2"
SIZE = "100 100M 1G 1g 1GB 2gb 1.5G 512K 1T 0 1GiB 4Gig -1 1e3 G 100B 1P"
TIME = "10 10:00 1:00:00 1-0 1-12 1-12:30 2-00:00:00 0 infinite UNLIMITED 2h 30min 1:00:00:00 1.5 1- :30 90:90 1d"
MOMENT = """now now+1hour now+30 now+2days now+1h tomorrow midnight noon teatime 16:00 4:00pm 25:00 2035-01-20 01/20/35
    2035-01-20T12:34:00 2035-13-01 2035/01/20 soon now+1week 20.01.2035"""
GPUS = "1 2 0 3 a100:1 1,1 gpu:1 -1 1.5 1:a100"
TEXT = "a a_b a-b a.b a/b 1 a,b a:b %j $X é"
VALUES = {
    "acctg-freq": "30 task=30 energy=10,task=5 task task=x foo=1 0",
    "array": "1-4 1,3,5 0-15:4 1-10%2 1 1..4 4-1 1-4% 1-4:0 [1-4] 1- a 1-3,7 1;2 1:4 {1..4}",
    "begin deadline": MOMENT,
    """cores-per-socket cpus-per-gpu cpus-per-task mincpus ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node
    ntasks-per-socket ntasks-per-tres sockets-per-node tasks-per-node threads-per-core core-spec thread-spec segment
    resv-ports wait-all-nodes oom-kill-step nice priority""": COUNT,
    "cpu-freq": "high low medium 2000000 low-high Performance low-high:OnDemand fast 2GHz high-low highm1",
    "delay-boot time time-min": TIME,
    "dependency": "singleton afterany:1 afterany:1:2 after:1+5 afterany:1,singleton afterany afterany: before:1 x:y",
    "distribution": "block cyclic block:cyclic cyclic:fcyclic plane=2 plane *:block block,Pack blok block:x",
    "exclude nodelist": "n1 n[1-2] n1,n2 n[1-2 n[2-1] n[1,3] n[a-b]",
    "exclusive": "user mcs topo yes true 1",
    "export": "ALL NONE A=1 ALL,A=1 NIL A",
    "extra-node-info": "1 1:2 1:2:1 *:2 *:*:1 a 1:a 0",
    "get-user-env": "10 10L S x",
    "gpu-bind": "closest none verbose,closest single:1 map_gpu:0,1 mask_gpu:0x1 per_task:1 nearest",
    "gpu-freq": "high low memory=high 1000 high,verbose fast",
    "gpus gpus-per-node gpus-per-socket gpus-per-task": GPUS,
    "gres": "gpu gpu:1 gpu:2 gpu:0 none gpu:a100:1 gpu=1 gpu:1,gpu:1 gpu: gpu:-1 gpu:1.5 gpu:a100:x gpu;1",
    "gres-flags": "enforce-binding disable-binding enforce one-task-per-sharing",
    "hint": "nomultithread multithread compute_bound memory_bound nomultithreading no_multithread",
    "kill-on-invalid-dep": "yes no true 1",
    "mail-type": "END FAIL ALL BEGIN,END end NONE FINISH END,FINISH TIME_LIMIT_90 TIME_LIMIT_70 END;FAIL abe",
    "mem mem-per-cpu mem-per-gpu tmp": SIZE,
    "mem-bind": "local none verbose,local rank map_mem:0 mask_mem:0x1 sort remote",
    "mem-update": "10@5 10 0@5 x@y",
    "no-kill": "off on yes",
    "nodes": "1 2 1-2 2-4 4-2 0 1,2 1-4:2 1k x 1.5 -1 1- 2:ppn=4",
    "open-mode": "append truncate a overwrite w",
    "partition": "batch",
    "profile": "task all none task,energy cpu",
    "propagate": "ALL NONE STACK CORE,STACK x",
    "requeue": "expedite yes",
    "signal": "USR1 USR1@60 B:USR1@60 SIGTERM@30 10@60 B:10 R:USR1 USR3 USR1@ USR1@1m B:SIGUSR1@90 @60 0",
    "switches": "1 1@60 2@1:00:00 x 0",
    "tres-bind": "gres/gpu:closest gres/gpu:none gpu:closest gres/gpu",
    "tres-per-task": "cpu=2 gres/gpu:1 gres/gpu=1 mem=1G cpu:2",
}
VALUES_OF = {name: values.split() for names, values in VALUES.items() for name in names.split()}
OPTIONS = {name: option for release in RELEASES for name, option in options_of("sbatch", release).items()}
# Those that people use together, and that can clash.
COMMON = """nodes ntasks ntasks-per-node cpus-per-task cpus-per-gpu gpus gpus-per-node gpus-per-task gres mem
    mem-per-cpu mem-per-gpu exclusive oversubscribe ntasks-per-gpu time hint threads-per-core gpus-per-socket
    sockets-per-node""".split()


def mutated(text, rng):
    at, other = rng.randrange(len(text) or 1), rng.choice("aeist019-_:,.=%")
    before, after = text[:at], text[at + 1 :]
    return rng.choice([before + after, before + other + after, before + other + text[at:], text + other, text.upper()])


def plain_directive(name, rng):
    option = OPTIONS[name]
    has_value = option.needs_value or (option.takes_value and rng.random() < 0.6)
    value = rng.choice(VALUES_OF.get(name, TEXT.split())) if has_value else None
    if value and rng.random() < 0.2:
        value = mutated(value, rng)
    if option.letter and rng.random() < 0.3:
        return f"-{option.letter}{rng.choice(['', ' ']) if value else ''}{value or ''}"
    return f"--{name}" if value is None else f"--{name}{rng.choice('=== ')}{value}"


SLIPS = [
    lambda text, rng: re.sub(r"[a-z-]{4,}", lambda name: mutated(name[0], rng), text, count=1),
    lambda text, rng: re.sub(r"[a-z-]{4,}", lambda name: name[0][: rng.randrange(3, len(name[0]))], text, count=1),
    lambda text, rng: text.replace("=", rng.choice([" = ", " =", "= ", "==", ":"]), 1),
    lambda text, rng: text.replace("--", rng.choice(["-", "", "---", "-- ", "\u2013", "\u2014", "\u2013-"]), 1),
    lambda text, rng: text + rng.choice([" x", " # x", "#x", " (x)", ";", ",", " \\", "\u00a0", "\u200b", "\t", "=1"]),
    lambda text, rng: re.sub(
        "=(.*)", rng.choice([r'="\1"', r"='\1'", r'="\1', r"=\1'", "=\u201c\\1\u201d", "="]), text
    ),
    lambda text, rng: rng.choice(["\u00a0", "\u200b", "  ", "\t"]) + text.replace(" ", rng.choice("\u00a0\t")),
    lambda text, rng: re.sub("[= ].*", "", text),
]


def directives(name, rng):
    text = plain_directive(name, rng)
    return [rng.choice(SLIPS)(text, rng) if rng.random() < 0.35 else text]


def combination(rng):
    """Each is sound by itself."""
    names = rng.sample(COMMON, rng.randint(2, 4))
    values = {name: rng.choice(VALUES_OF.get(name, [""])[:2]) for name in names}
    return [f"--{name}={values[name]}" if OPTIONS[name].needs_value else f"--{name}" for name in names]


def scripts(count, seed):
    rng, names = random.Random(seed), sorted(OPTIONS)
    for index in range(count):
        lines = directives(names[index % len(names)], rng) if rng.random() < 0.85 else combination(rng)
        if rng.random() < 0.15:
            lines.insert(rng.randrange(2), rng.choice(["--job-name=a", "-t 5", "--comment=x"]))
        separator = rng.choice(["\n#SBATCH "] * 4 + [" "])
        yield f"#!/bin/bash\n#SBATCH {separator.join(lines)}\ntrue\n"
