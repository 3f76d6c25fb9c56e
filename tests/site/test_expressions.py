"""An expression means the same in Python and in each Lua, and no text in the settings becomes code."""

import fnmatch
import functools
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmkit.escaping import printable
from slurmkit.notation.releases import NEWEST
from slurmkit.site import PolicyError
from slurmkit.site.config.expressions import compile_condition
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.config.vocabulary import Mentions, Scope
from slurmkit.site.filters.render import render
from slurmkit.site.sandbox import LUA_VERSIONS, Sandbox, lua_source, lua_value
from tests.site.simulating import simulate

NUMBER_FACTS, TEXT_FACTS = ("gpus", "nodes", "memory_gb"), ("partition", "user")
FUNCTIONS = {"min": min, "max": max, "ceil": math.ceil, "matches": fnmatch.fnmatchcase}
AWKWARD = "ab-.%*?]é\"'\\\n$^("
strings = st.text(AWKWARD, max_size=4)
globs = st.lists(st.sampled_from([*AWKWARD.replace("]", ""), "[ab]", "[!a]", "[a-c]"]), max_size=4).map("".join)
texts = st.sampled_from(TEXT_FACTS) | strings.map(repr)
numbers = st.recursive(
    st.sampled_from([*NUMBER_FACTS, "0", "1", "2", "7", "60", "0.5", "0.1", "2.25"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%"]), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
        | st.builds("{}({})".format, st.sampled_from(["-", "ceil"]), inner)
    ),
    max_leaves=5,
)
comparisons = st.sampled_from(["<", "<=", "==", "!=", ">", ">="])
membership = st.sampled_from(["in", "not in"])
conditions = st.recursive(
    st.builds("{} {} {}".format, numbers, comparisons, numbers)
    | st.builds("{} {} {} {} {}".format, numbers, comparisons, numbers, comparisons, numbers)
    | st.builds("{} {} {}".format, texts, st.sampled_from(["==", "!=", "in", "not in"]), texts)
    | st.builds("{} {} [{}, {}]".format, texts, membership, texts, texts)
    | st.builds("{} {} ({}, {})".format, numbers, membership, numbers, numbers)
    | st.builds("matches({}, {!r})".format, texts, globs)
    | st.just("exclusive"),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner)
        | st.builds("not ({})".format, inner)
        | st.builds("(({}) if ({}) else ({}))".format, inner, inner, inner)
    ),
    max_leaves=4,
)
facts = st.fixed_dictionaries(
    {
        **dict.fromkeys(NUMBER_FACTS, st.integers(0, 9) | st.sampled_from([0.5, 1.25, 1000])),
        **dict.fromkeys(TEXT_FACTS, strings),
        "exclusive": st.booleans(),
    }
)


@functools.cache
def lua_with_expressions(version):
    sandbox = Sandbox(version)
    sources = lua_value({name: lua_source(name) for name in ("expressions", "arithmetic", "ranges")})
    sandbox.run(
        f'local s = {sources} function use(n) return (loadstring or load)(s[n])(use) end x = use("expressions")'
    )
    return sandbox


def in_lua(expression, values, version):
    table = ", ".join(
        f"{name} = {value if type(value) is float else lua_value(value)}" for name, value in values.items()
    )
    job = f"local values, job = {{ {table} }}, {{}} function job.fact(_, name) return values[name] end"
    return lua_with_expressions(version).run(
        f"{job} return {compile_condition(expression, 'when', Scope({}, Mentions()))}"
    )


@given(conditions, facts)
@settings(max_examples=600)
def test_an_expression_means_what_it_does_in_python(expression, values):
    results = {in_lua(expression, values, version) for version in LUA_VERSIONS}
    try:
        assert results == {eval(expression, dict(FUNCTIONS), values)}
    except ZeroDivisionError:  # which in a rule is an unknown value
        assert len(results) == 1


@given(
    conditions,
    facts,
    st.sets(st.sampled_from([*NUMBER_FACTS, *TEXT_FACTS, "exclusive"])),
    st.integers(0, 3),
    st.booleans(),
)
def test_what_is_decided_from_less_knowledge_holds_for_the_real_values(expression, values, hidden, slack, as_range):
    partial = {name: value for name, value in values.items() if name not in hidden}
    if as_range:
        partial |= {name: [int(values[name]) - slack, int(values[name]) + 1] for name in hidden & set(NUMBER_FACTS)}
    assert in_lua(expression, partial, "51") in (None, in_lua(expression, values, "51"))


ESCAPES = [
    '"',
    "'",
    "\\",
    "]]",
    "]==]",
    "--",
    "\n",
    "\r",
    ") os.exit() (",
    "%s",
    "%",
    "é",
    "\x1b[0m",
    "\u2028",
    "{{",
    "}}",
    " ",
]
hostile = st.lists(st.sampled_from(ESCAPES), max_size=6).map(lambda parts: "a" + "".join(parts) + "z")


@given(hostile, st.sampled_from(["51", "54"]))
def test_no_text_in_the_settings_escapes_into_code(text, version):
    plain = text.replace("{{", "{").replace("}}", "}")
    value = "".join(letter for letter in text if letter >= " ")
    toml = f"""# {value}
        [[rules]]
        name = "r"
        when = {json.dumps(f"job_name == {plain!r} and not in_group({'g' + value!r}) or job_name == {plain!r}")}
        warn = {json.dumps(text)}
        fix = "{{job_name}}"
        set.comment = {json.dumps(value)}"""
    lua = render(parse_settings(toml), NEWEST).encode()
    outcome = simulate(lua, ["sbatch", "-J", plain, "x"], {}, NEWEST, lua_version=version)
    assert outcome.added == [{"comment": value.replace("{{", "{").replace("}}", "}")}] and not outcome.failures
    assert len(outcome.messages) == 1 and outcome.messages[0].isprintable()
    assert outcome.findings[0].message == printable(" ".join(plain.split()))
    assert outcome.findings[0].fix == printable(plain)


@given(st.text("gpus01 ()[]\"'.,<=+*_:#\\\nandot", max_size=12))
def test_any_text_is_refused_clearly_or_gives_lua_that_runs(text):
    try:
        assert in_lua(text, {"gpus": 1}, "51") in (True, False, None)
    except PolicyError as error:
        assert str(error).startswith("when, column ")


@pytest.mark.parametrize(
    "text",
    [
        "(" * 1000 + "exclusive" + ")" * 1000,
        "not " * 900 + "exclusive",
        "1 + " * 900 + "1 > 0",
        "gpus > " + "9" * 3000,
        "x" * 5000,
    ],
    ids=["brackets", "not", "sum", "number", "length"],
)
def test_an_absurd_expression_is_refused(text):
    with pytest.raises(PolicyError, match=r"^when"):
        compile_condition(text, "when", Scope({}, Mentions()))
