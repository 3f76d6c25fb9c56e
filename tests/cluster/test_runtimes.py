"""Each row of docs/runtimes.md with the real runtime, in a job of fewer CPUs than its node, which nothing binds."""

import os

import pytest

from tests.cluster import harness

pytestmark = [pytest.mark.cluster, harness.DOWNLOADS]
ONE_THREAD = "sed -i 's/CoresPerSocket=16 ThreadsPerCore=2/CoresPerSocket=16 ThreadsPerCore=1/' /etc/slurm/slurm.conf"
PACKAGES = "go-nocgo julia r-base r-parallelly r-data.table openjdk nodejs rust make cmake".split()
FILES = {
    "procs.go": 'package main\nimport ("fmt"; "runtime")\nfunc main() { fmt.Println(runtime.GOMAXPROCS(0)) }',
    "Count.java": "class Count { public static void main(String[] a) {"
    "System.out.println(Runtime.getRuntime().availableProcessors()); } }",
    "team.c": '#include <omp.h>\n#include <stdio.h>\nint main() { printf("%d\\n", omp_get_max_threads()); }',
    "pool.js": "const fs = require('fs'), count = () => fs.readdirSync('/proc/self/task').length, before = count();"
    "fs.stat('.', () => console.log(count() - before))",
    "Makefile": "all:\n\t@echo $(patsubst -j%,%,$(filter -j%,$(MAKEFLAGS)))",
    "project/CMakeLists.txt": "cmake_minimum_required(VERSION 3.12)\nproject(p NONE)\n"
    "add_custom_target(jobs ALL printenv MAKEFLAGS VERBATIM)",
    "crate/Cargo.toml": '[package]\nname = "crate"\nedition = "2021"\n[dependencies]\nrayon = "1"',
    "crate/src/main.rs": 'fn main() { println!("{} {}", rayon::current_num_threads(), env!("JOBS")); }',
    "crate/build.rs": 'fn main() { println!("cargo:rustc-env=JOBS={}", std::env::var("NUM_JOBS").unwrap()); }',
    ".cargo/config.toml": '[source.crates-io]\nreplace-with = "debian"\n[source.debian]\n'
    'directory = "/usr/share/cargo/registry"\n[target.x86_64-unknown-linux-gnu]\nlinker = "cc"',
}
CARGO = "cd crate; rm -rf target; cargo run -q --offline"
# The option of `exec`, and a command that prints the runtime's count.
RUNTIMES = {
    "go": ("", "go run procs.go"),
    "rayon": ("", f"{CARGO} | cut -d' ' -f1"),
    "julia's CPUs": ("", "julia -E Sys.CPU_THREADS"),
    "parallelly": (
        "",
        "env -u SLURM_CPUS_ON_NODE -u SLURM_CPUS_PER_TASK Rscript -e 'cat(parallelly::availableCores())'",
    ),
    "openmp": ("--limit-threads", "cc -fopenmp team.c -o team && ./team"),
    "nproc": ("--limit-threads", "nproc"),
    "cargo": ("--runtime=cargo", f"{CARGO} | cut -d' ' -f2"),
    "cmake": (
        "--runtime=cmake",
        "cmake -S project -B build >/dev/null && cmake --build build | grep -oP -- '-j\\K\\d+'",
    ),
    "java": ("--runtime=java", "java Count.java 2>/dev/null"),
    "julia's threads": ("--runtime=julia", "julia -E 'Threads.nthreads()'"),
    "make": ("--runtime=make", "make"),
    "node": ("--runtime=node", "node pool.js"),
    "mclapply": ("--runtime=r", "Rscript -e 'cat(length(unique(parallel::mclapply(1:9, function(i) Sys.getpid()))))'"),
    "data.table": ("--runtime=r", "Rscript -e 'cat(data.table::getDTthreads())'"),
}
CANNOT_BE_TOLD = [
    "Rscript -e 'cat(parallel::detectCores())'",
    "julia -t auto -E 'Threads.nthreads()'",
    "node -p 'os.availableParallelism()'",
]
GET_RAYON = "apt-get update -qq && apt-get install -y -qq -d --no-install-recommends librust-rayon-dev && "
CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


@pytest.fixture(scope="module")
def cluster():
    with harness.start("24.11", "wide", ONE_THREAD) as cluster:
        cluster.install_from_conda(*PACKAGES)
        harness.run_without_cluster("24.11", cluster.folder, f"{GET_RAYON} cp /var/cache/apt/archives/librust*.deb .")
        for name, text in FILES.items():
            cluster.write(name, f"{text}\n")
        cluster.run("for deb in *.deb; do dpkg -x $deb /; done; chmod -R a+w crate project", user="root")
        yield cluster


def count(cluster, cpus, before, command):
    # One of conda-forge's libraries for Julia needs an executable stack.
    variables = "export PATH=$PATH:/job/conda/bin GLIBC_TUNABLES=glibc.rtld.execstack=2"
    script = cluster.write("command", f"#!/bin/bash\n{variables}\n{command}\n")
    return cluster.job(f"sbatch -n1 -c{cpus}", f"{before} {script}", timeout=400).strip()


@pytest.mark.parametrize("name", RUNTIMES)
def test_it_reports_the_jobs_count(cluster, name):
    option, command = RUNTIMES[name]
    assert CPUS > 1, "a job of one CPU must be smaller than its node"
    for cpus in (1, 2):
        assert count(cluster, cpus, f"slurmkit exec {option} --", command) == str(cpus)
    assert count(cluster, 1, f'eval "$(slurmkit env {option.replace("--limit-threads", "")})";', command) == "1"


@pytest.mark.parametrize("command", CANNOT_BE_TOLD)
def test_it_cannot_be_told(cluster, command):
    assert int(count(cluster, 1, "slurmkit exec --limit-threads --runtime=all --", command)) > 1


def test_the_plugin_tells_those_that_need_no_option(cluster):
    cluster.run("slurmkit spank install", user="root")
    for option, command in RUNTIMES.values():
        assert option or count(cluster, 1, "", command) == count(cluster, 1, "srun", command) == "1", command
