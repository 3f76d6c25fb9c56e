from slurmkit.diagnose.pending.placement import judge_request
from slurmkit.model.resources import Partition
from slurmkit.notation.releases import NEWEST
from slurmkit.site.job_shape import job_shape
from slurmkit.slurm.scontrol_resources import parse_nodes
from tests.diagnose.stand_ins import ClusterThatShows


def test_a_request_for_the_cores_that_a_node_keeps_for_the_system():
    nodes = parse_nodes("NodeName=n1 CPUTot=56 CPUSpecList=27,55 RealMemory=128000")
    cluster = ClusterThatShows(nodes=nodes, partitions=[Partition("big", False, None, nodes="n1")])
    wait = judge_request(job_shape({"nodes": "1", "ntasks": "56", "mem": "2G"}, NEWEST), "big", cluster)
    assert wait.because.endswith("partition big can give is 54 CPUs, since a node keeps 2 CPUs for the system")
    assert wait.next_steps == ["If less will do, submit it again with --ntasks=54."]
