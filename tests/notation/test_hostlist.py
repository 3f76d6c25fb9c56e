import contextlib
import re

import hostlist as oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit import SlurmkitError, expand_hostlist
from slurmkit.notation.hostlist import find_in_hostlist, first_in_hostlist


@st.composite
def ranges(draw):
    first, width = draw(st.integers(0, 120)), draw(st.integers(1, 4))
    return f"{first:0{width}}" + draw(st.sampled_from(["", f"-{first + 3:0{width}}"]))


brackets = st.lists(ranges(), min_size=1, max_size=3).map(lambda items: f"[{','.join(items)}]")
words = st.from_regex(r"[a-c][a-c0-2-]{0,2}", fullmatch=True)
patterns = st.tuples(words, st.lists(st.one_of(brackets, words), max_size=3)).map(lambda p: p[0] + "".join(p[1]))
hostlists = st.lists(patterns, min_size=1, max_size=4).map(",".join)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[09-10],a1", ["n09", "n10", "a1"]),
        ("n[9-10]", ["n9", "n10"]),
        ("b,a,b", ["b", "a", "b"]),
        ("r[1-2]n[3,1].ib", ["r1n3.ib", "r1n1.ib", "r2n3.ib", "r2n1.ib"]),
        ("\ufeffn[1-2]\r\n\r\nnœud3 ,, x\r\n", ["n1", "n2", "nœud3", "x"]),
        ("r[0-1]s[0-1]n[0-1]", "r0s0n0 r0s0n1 r1s0n0 r1s0n1 r0s1n0 r0s1n1 r1s1n0 r1s1n1".split()),
        ("", []),
    ],
)
def test_expands_in_the_order_given(text, names):
    assert expand_hostlist(text) == names


@given(hostlists)
def test_agrees_with_python_hostlist(text):
    ours, theirs = expand_hostlist(text), oracle.expand_hostlist(text, allow_duplicates=True)
    assert sorted(ours) == sorted(theirs)
    # With three brackets in a name, its order is not Slurm's. tests/cluster has Slurm judge that.
    assert ours == theirs or re.search(r"(\[[^]]*][^,[]*){3}", text)


@given(hostlists, st.data())
def test_finding_agrees_with_expanding(text, data):
    names = expand_hostlist(text)
    name = data.draw(st.sampled_from(names)) + data.draw(st.sampled_from(["", "", "0", "a"]))
    assert find_in_hostlist(text, name) == (names.index(name) if name in names else None, len(names))


@pytest.mark.parametrize(
    "text", ["n[", "n]", "n[1]]", "n[[1]]", "n[]", "n[2-1]", "n[a]", "n[1-]", "n[1-999999999]", "n[1-9999]" * 3, None]
)
def test_refuses_with_an_example(text):
    with pytest.raises(SlurmkitError, match=r"write it like 'n\[09-10\],a1'"):
        expand_hostlist(text)


@given(st.text("n01-[], \n²", max_size=14))
def test_any_text_is_expanded_or_refused(text):
    with contextlib.suppress(SlurmkitError):
        assert not set("[], \n") & set("".join(expand_hostlist(text)))


@given(hostlists | st.sampled_from([",a,b c", "a[1-3]b[1,2,3]c[1-2],d[1-3]"]), st.integers(0, 4) | st.integers(0, 30))
def test_the_first_names(text, most):
    assert first_in_hostlist(text, most) == expand_hostlist(text)[:most]
