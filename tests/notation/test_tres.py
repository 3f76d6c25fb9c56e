from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.tres import parse_billing_weights, parse_tres

NAMES = st.sampled_from(["cpu", "mem", "gres/gpu", "gres/gpu:a100", "license/x@db"])


def test_memory_is_in_mib():
    assert parse_tres("cpu=2,mem=1.50G,node=1,odd,x=") == {"cpu": 2, "mem": 1536, "node": 1}


@given(st.dictionaries(NAMES, st.integers(0, 10**12)), st.text())
def test_a_list_is_read_back(amounts, noise):
    assert parse_tres(",".join(f"{name}={count}" for name, count in amounts.items())) == amounts
    assert all(count >= 0 for count in parse_tres(noise).values())


def test_billing_weights():
    weights = parse_billing_weights('"CPU=1.0,Mem=0.25G,GRES/gpu:a100=.5,license/x=2"')
    assert weights == {"cpu": 1, "mem": 0.25 / 1024, "gres/gpu:a100": 0.5, "license/x": 2}


@given(st.text("CPUMemG=.,019"))
def test_any_text_gives_weights(text):
    assert all(weight >= 0 for weight in parse_billing_weights(text).values())
