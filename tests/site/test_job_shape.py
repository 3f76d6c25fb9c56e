import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.model.step_request import read_request
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import NEWEST
from slurmkit.site.job_shape import job_shape, predict_batch_variables
from tests.lint.generated import COMMON, VALUES_OF


def options(text):
    return parse_command_line("sbatch", text.split(), NEWEST)[0].options


@pytest.mark.parametrize(
    ("text", "nodes", "cpus", "cpus_per_node"),
    [
        ("", (1, 1), (1, 1), (1, 1)),
        ("-n8 --ntasks-per-node=2", (4, 4), (8, 8), (2, 2)),
        ("-N1 --gpus=2 --cpus-per-gpu=8", (1, 1), (16, 16), (16, 16)),
        ("-N2 -n8 -c2", (2, 2), (16, 16), (8, 14)),
        ("--gpus=8", (1, 8), (1, 8), (1, 1)),
        ("-N1 -n8 --overcommit", (1, 1), (1, None), (1, None)),
    ],
)
def test_the_least_and_the_most(text, nodes, cpus, cpus_per_node):
    shape = job_shape(options(text), NEWEST)
    assert (shape.nodes, shape.most_nodes) == nodes
    assert (shape.cpus, shape.most_cpus) == cpus
    assert (shape.cpus_per_node, shape.most_cpus_per_node) == cpus_per_node


@pytest.mark.parametrize("gpus", ["--gres=gpu:a:2", "--gpus=6", "--gpus-per-task=2", "--tres-per-task=gres/gpu=1"])
def test_a_step_of_the_whole_job_has_the_jobs_gpus(gpus):
    given = options(f"-N2 -n6 --ntasks-per-node=3 {gpus}")
    assert read_request(given, {}, NEWEST, 2).gpus == job_shape(given, NEWEST).gres_per_node["gpu"]


VALUES = st.sampled_from([*VALUES_OF["nodes"], *VALUES_OF["gres"], "9" * 400, "9" * 18]) | st.text()


@given(st.dictionaries(st.sampled_from([*COMMON, "nodelist"]), VALUES, max_size=5))
def test_any_options_have_a_shape(any_options):
    assert int(predict_batch_variables(any_options, NEWEST)["SLURM_JOB_NUM_NODES"]) >= 1
