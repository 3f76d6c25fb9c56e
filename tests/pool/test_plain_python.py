"""The pool against plain calls: on the programs in programs/, and on programs that hypothesis makes up."""

import copy
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slurmkit
from tests.pool.behaviour import script
from tests.pool.programs import PROGRAMS

START = """
import functools, numpy as np
K, CONFIG, SMALL, LARGE = 1, {"rate": 1, "layers": [1]}, np.ones(3), np.ones(1 << 17)
LAYERS, model, MEMO, scratch = CONFIG["layers"], None, {}, []

def helper(x):
    return x + K

class Model:
    bias, table = 0, {"a": 1}
    def __init__(self, weights):
        self.weights = weights
    def predict(self, x):
        return [helper(x), self.bias, self.table["a"], *self.weights]
    def train(self, x):
        self.weights.append(x)
        return self

def make_closure(state):
    return lambda x: [x, *state]

instance, state = Model([1]), [1]
closure = make_closure(state)

@functools.cache
def cached():
    return K * 100 + CONFIG["rate"]

def kept(x):
    global model
    model = model or [K, SMALL[0]]
    return [x, *model, MEMO.setdefault("rate", CONFIG["rate"]), cached()]

def reuses(x):
    scratch[:] = [x, K]
    return scratch

def spoils(given, x):
    given["rate"] += x
    return given

def spoils_rarely(given, x):
    given["rate"] += x == 37
    return given["rate"]

def forget():
    global model
    model = None
    MEMO.clear()
    cached.cache_clear()
"""
CHANGES = [
    "K = {n}",
    "CONFIG['rate'] = {n}",
    "CONFIG = {{'rate': {n}, 'layers': LAYERS}}",
    "LAYERS.append({n})",
    "LAYERS = [{n}]",
    "SMALL[0] = {n}",
    "SMALL = np.full(3, {n})",
    "LARGE[-1] = {n}",
    "LARGE = np.full(1 << 17, {n})",
    "def helper(x): return x * {n} - K",
    "helper.__code__ = (lambda x: x - {n}).__code__",
    "Model.bias = {n}",
    "Model.table['a'] = {n}",
    "Model.predict = lambda self, x: [{n}, x, self.bias]",
    "class Model(Model): bias = {n}",
    "instance.weights.append({n})",
    "instance = Model([{n}])",
    "state[0] = {n}",
    "closure = make_closure([{n}])",
]
# The oracle makes each of these anew for each call, since a task has its own copy of what its function holds.
FUNCTIONS = [
    "helper",
    "lambda x: [x, K, CONFIG, CONFIG['layers'] is LAYERS]",
    "lambda x: [LAYERS, helper(x)]",
    "lambda x: [SMALL.sum(), LARGE[-1], x]",
    "lambda x, held=LARGE: held[-1] + x",
    "lambda x: Model([x])",
    "lambda x: instance.predict(x)",
    "instance.predict",
    "own(instance).train",
    "closure",
    "lambda x: closure(x)",
    "kept",
    "lambda x: [kept(x), Model.bias]",
    "reuses",
    "functools.partial(spoils, own(CONFIG))",
    "functools.partial(spoils_rarely, own(CONFIG))",
]
# These take a second argument.
PAIRS = [("spoils", "own(CONFIG)"), ("spoils_rarely", "own(CONFIG)"), ("Model.train", "own(instance)")]
PAIRS += [("lambda array, x: array[-1] + x", array) for array in ("SMALL", "LARGE", "LARGE[1::2]")]

CHANGE = st.builds(lambda text, n: text.format(n=n), st.sampled_from(CHANGES), st.integers(0, 3))
CALL = st.tuples(
    st.sampled_from([(function, None) for function in FUNCTIONS] + PAIRS),
    st.sampled_from([1, 2, 7, 60]),
    st.sampled_from(["submit", None, 1, 3, 100]),  # or a chunksize
)


def plain(value):
    """As it is at this moment, in terms that compare across two copies of a script."""
    if isinstance(value, (list, dict)):
        return [plain(each) for each in (value.values() if isinstance(value, dict) else value)]
    return ["Model", plain(value.weights)] if hasattr(value, "weights") else value


def expected_of(scope, function, argument, count):
    def call(x):
        return eval(function, scope)(*([eval(argument, scope)] if argument else []), x)

    return [plain(call(x)) for x in range(count)]


def start(pool, scope, function, argument, count, how):
    """Returns an iterator of the results."""
    function, first = eval(function, scope), [eval(argument, scope)] if argument else []
    if how == "submit":
        return (future.result() for future in [pool.submit(function, *first, x) for x in range(count)])
    return pool.map(function, *([each] * count for each in first), range(count), chunksize=how)


@pytest.fixture(scope="module", params=[1, 2, 3])
def pool(request):
    with slurmkit.Executor(request.param, where="local") as pool:
        yield pool


STEPS = st.lists(CHANGE | CALL | CALL | st.just("wait"), min_size=3, max_size=25)


@settings(max_examples=120)
@given(STEPS)
def test_a_made_up_program_gets_what_plain_calls_give(pool, steps):
    check_program(pool, steps)


@settings(max_examples=15)
@given(steps=STEPS, edit=CHANGE)
def test_so_it_does_from_a_journal_that_other_programs_have_filled(tmp_path, steps, edit):
    for program in (steps, [edit, *steps], steps):
        with slurmkit.Executor(1, journal=tmp_path / "journal") as pool:
            check_program(pool, program)
    assert pool.summary().tasks == 0


def check_program(pool, steps):
    ours, oracle, started = script(START), script(START), []
    ours["own"], oracle["own"] = (lambda value: value), copy.deepcopy

    def finish():
        while started:
            results, expected = started.pop()
            assert list(map(plain, results)) == expected

    for step in steps:
        if step == "wait":
            finish()
        elif isinstance(step, str):
            exec(f"{step}\nforget()", ours)
            exec(f"{step}\nforget()", oracle)
        else:
            call, count, how = step
            started.append((start(pool, ours, *call, count, how), expected_of(oracle, *call, count)))
    classes = dict(vars(ours["Model"]))
    finish()
    assert vars(ours["Model"]) == classes
    for name in ("CONFIG", "LAYERS", "instance"):  # no task has changed the driver's
        assert plain(ours[name]) == plain(oracle[name])


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_program(program, tmp_path):
    done = subprocess.run(
        [sys.executable, program], cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False
    )
    assert (done.stdout, done.stderr) == ("passed\n", "")
