from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.features import may_serve, node_counts

FEATURES = st.sets(st.sampled_from("abc"))
EXPRESSIONS = st.recursive(
    st.sampled_from("abc"),
    lambda inner: st.tuples(inner, st.sampled_from("&|"), inner).map("({0[0]}{0[1]}{0[2]})".format),
)


@given(EXPRESSIONS, FEATURES)
def test_it_agrees_with_python_where_brackets_settle_the_order(expression, features):
    assert may_serve(expression, features) == eval(expression, {name: name in features for name in "abc"})


def test_without_brackets_it_goes_from_left_to_right():
    assert [may_serve(text, {"a"}) for text in ("a|b&c", "c&b|a", "[a|b]", "a,b", "b*2")] == [
        False,
        True,
        True,
        False,
        True,
    ]


@given(st.text("ab&|()[],*"), FEATURES)
def test_any_text_gives_an_answer(text, features):
    assert may_serve(text, features) in (True, False)


def test_counts():
    assert node_counts("[a*2&(b|c)*1&d]") == {"a": 2, "(b|c)": 1}
