import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.slurm_conf import conf_lines, node_address


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("NodeName=n[1-4] CPUs=4", None),
        ("NodeName=n[1-4] NodeHostname=host[5-8]", "host6"),
        ("nodename = n[1-4] NodeHostname=h[1-4] \\ \r\n  NODEADDR = 10.0.0.[1-4] # NodeAddr=x", "10.0.0.2"),
        ('NodeName=n20 NodeAddr=a\nNodeName="n1,n2" NodeAddr="fd00::1,fd00::2"', "fd00::2"),
        ("#NodeName=n2 NodeAddr=old\nNodeName=n[1-4] NodeAddr=shared", "shared"),
        ("NodeName=n[ NodeAddr=a\nPartitionName=p Nodes=n[1-4]", None),
    ],
)
def test_a_nodes_address(text, address):
    assert node_address(text, "n2") == address


def test_comments_and_continued_lines():
    assert conf_lines("a=1\\#2 # b\n\n c \\ # d\ne\n") == ["a=1\\#2", "c e"]


@given(st.lists(st.sampled_from(["NodeName=", "NodeAddr=", "n2", "n[1-3]", "x", " ", "\n", "#", "\\", "[", '"', ","])))
def test_any_text_gives_a_word_or_nothing(pieces):
    address = node_address("".join(pieces), "n2")
    assert address is None or address.split() == [address]
