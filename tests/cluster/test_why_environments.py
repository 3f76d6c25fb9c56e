"""The next steps about conda and `module`, followed with the real programs, which the lab lacks."""

import pytest

from slurmkit.model.next_steps import Next
from tests.cluster import harness
from tests.cluster.asking_why import ENDED, Scenes, commands_in, follows

pytestmark = [pytest.mark.cluster, harness.DOWNLOADS]

GET_MODULES = "apt-get update -qq && apt-get install -y -qq -d --no-install-recommends environment-modules"


@pytest.fixture(scope="module")
def scenes():
    with harness.start("24.11") as cluster:
        yield Scenes(cluster)


def advised(scenes, name, script, step):
    """Run the script, and return the command of the step that `why` prints for it."""
    scenes.submit_script(name, "", script, before="PATH=/job/conda/condabin:$PATH")
    scenes.wait_until(name, ENDED)
    return commands_in(scenes.printed(name, step)[0])[0]


@follows(Next.FIND_MODULE)
def test_the_modules_are_listed(scenes):
    harness.run_without_cluster("24.11", scenes.cluster.folder, f"{GET_MODULES} && cp /var/cache/apt/archives/*.deb .")
    scenes.as_root("dpkg -i *.deb")
    command = advised(scenes, "misspelt", "#!/bin/bash -l\nmodule load nul\n", Next.FIND_MODULE)
    assert "null" in scenes.cluster.run(f"bash -lc '{command}' 2>&1").stdout.split()
    scenes.again("misspelt", script="#!/bin/bash -l\nmodule load null\n")
    scenes.wait_until("misspelt", "COMPLETED")


@follows(Next.CONDA_HOOK, Next.LIST_ENVIRONMENTS)
def test_an_environment_of_conda_is_activated(scenes):
    scenes.cluster.install_from_conda("conda")
    hook = advised(scenes, "no_hook", "conda activate base", Next.CONDA_HOOK)
    listing = advised(scenes, "no_such", f"{hook}\nconda activate bsae", Next.LIST_ENVIRONMENTS)
    assert "base" in scenes.cluster.run(f"/job/conda/condabin/{listing}").stdout.split()
    advice = f"{hook}\nconda activate base && [ $CONDA_PREFIX = /job/conda ]"
    scenes.again("no_hook", script=advice, before="PATH=/job/conda/condabin:$PATH")
    scenes.wait_until("no_hook", "COMPLETED")
