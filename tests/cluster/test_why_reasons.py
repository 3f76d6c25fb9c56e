"""Our list of reasons against those that each release's library has."""

import pytest

from tests.cluster import harness
from tests.diagnose.pending import reasons

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]

LIST_THEM = """python - <<'CODE'
import ctypes, glob
library = ctypes.CDLL(glob.glob("/usr/lib/*/slurm*/libslurmfull.so")[0])
names = ("job_state_reason_string", "slurm_job_state_reason_string", "job_reason_string")
reason_of = next(getattr(library, name) for name in names if hasattr(library, name))
reason_of.restype = ctypes.c_char_p
print(*(reason.decode() for number in range(500) if (reason := reason_of(number))))
CODE"""


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_we_know_every_reason(version):
    with harness.start(version, "wide") as cluster:
        known = {reason for reason in cluster.run(LIST_THEM).stdout.split() if not reason.isdigit()}
    for_other_numbers = {"InvalidReason", "InvaildReason", "?"}
    assert len(known) >= 195 and known - reasons.ALL <= for_other_numbers
