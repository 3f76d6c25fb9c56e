"""The recipes of docs/distributed.md, with the real frameworks' CPU builds."""

import pytest

from tests.cluster import harness
from tests.cluster.rank_shapes import NO_RESERVED_PORTS, SITE

pytestmark = [pytest.mark.cluster, harness.DOWNLOADS]
UNEVEN = "srun -K -w n3,n4 -N2 -n3"


@pytest.fixture(scope="module")
def cluster():
    with harness.start("24.11", "wide", SITE + NO_RESERVED_PORTS) as cluster:
        cluster.install_from_conda("python=3.13", "pytorch-cpu", "lightning", "jax", "jaxlib=*=*cpu*")
        cluster.run(
            "cp -r /opt/venv/lib/python3.13/site-packages/slurmkit conda/lib/python3.13/site-packages", user="root"
        )
        yield cluster


@pytest.mark.parametrize(
    ("options", "body", "ranks"),
    [
        ("-N2 --ntasks-per-node=2", "bash examples/all_reduce.sbatch", 4),
        ("-N2 --ntasks-per-node=1 -c4", "bash examples/torchrun.sbatch", 4),
        ("-N4 -n8", f"{UNEVEN} slurmkit exec --distributed -- python examples/all_reduce.py", 3),
        ("-N4 -n8", f"{UNEVEN} slurmkit exec --distributed --check -- python examples/lightning_fit.py", 3),
        ("-N4 -n8", f"{UNEVEN} python examples/jax_sum.py", 3),
        ("-N2 -n4", "slurmkit exec --distributed -- python examples/lightning_fit.py", 1),
        ("-N2 -n4", "python examples/jax_sum.py", 1),
    ],
)
def test_the_ranks_add_up(cluster, options, body, ranks):
    printed = cluster.job(f"sbatch {options}", f"PATH=/job/conda/bin:$PATH; {body}; echo status $?", timeout=400)
    assert f"{ranks} ranks add up to {ranks * (ranks + 1) // 2}\n" in printed and "status 0" in printed, printed
    assert "lightning" not in body or "they trained on 60 samples" in printed, printed
