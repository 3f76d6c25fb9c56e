from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit import SlurmkitError
from slurmkit.notation.releases import NEWEST
from slurmkit.site.config.settings import Settings, load_settings, parse_settings
from slurmkit.site.filters.render import render
from slurmkit.site.filters.validate import run_sample_commands
from tests.site.simulating import simulate

EXAMPLE = Path(__file__).parents[2] / "examples/slurmkit.toml"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('overlpa = "all"', "unknown key 'overlpa'; did you mean overlap?"),
        ('overlap = "whole_job"', 'did you mean "whole-job"?'),
        ("overlap = true", "overlap cannot be true"),
        ('cpus_per_task = "yes"', "true or false"),
        ("helpers = [1]", "helpers cannot be 1"),
        ('helpers = ["/bin/x"]', "no path"),
        ('[warnings]\nmem_per_cpu = "off"', "did you mean warnings.mem_per_gpu?"),
        ('[warnings]\noverlap = "off"', "above the first [table]"),
        ("warnings = 3", "warnings must be a table"),
        ("[defaults]", "two pairs of brackets"),
        ('[[defaults]]\noptions.tmie = "1"', "did you mean defaults[1].options.time?"),
        ('[[defaults]]\noptions.time = "an hour"', 'like "1-12:00:00"'),
        ("[[defaults]]\noptions.ntasks = 4.0", "ntasks cannot be 4.0"),
        ("[[defaults]]\noptions.exclusive = false", "like true"),
        ('[[defaults]]\noptions = { mem = "1G", mem-per-cpu = "1G" }', "cannot go with"),
        ("[[defaults]]\noptions.label = true", "not for sbatch"),
        ('spank.variables = ["A B"]', "spank.variables cannot be 'A B'"),
        ('spank.report = "yes"', "spank.report cannot be 'yes'"),
        ("format = 2", "reads format 1"),
        ("overlap = all", "not TOML"),
    ],
)
def test_bad_settings_name_the_key_and_the_fix(text, words):
    with pytest.raises(SlurmkitError) as error:
        parse_settings(text)
    assert words in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = EXAMPLE.read_text() + '\n\n# café\n[[defaults]]\noptions.comment = "Zürich"\n'
    (tmp_path / "slurmkit.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_settings(tmp_path / "slurmkit.toml") == parse_settings(text) != Settings()


KEYS = "overlap helpers default_partition defaults warnings spank command partition options time comment variables"
scalars = st.sampled_from(['"all"', '"srun"', '"]]\\""', "1", "true", '""', "2026-01-01", "nan"])
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{','.join(items)}]")
        | st.tuples(st.sampled_from(KEYS.split()), inner).map(lambda pair: "{{{} = {}}}".format(*pair))
    ),
    max_leaves=4,
)


@given(st.sampled_from(KEYS.split()), values)
def test_any_settings_are_refused_or_give_a_filter_that_runs(key, value):
    try:
        settings = parse_settings(f"{key} = {value}")
    except SlurmkitError as error:
        assert key in str(error)
    else:
        assert not simulate(render(settings, NEWEST).encode(), ["sbatch", "job.sh"], {}, NEWEST).failures
        run_sample_commands(render(settings, NEWEST).encode(), NEWEST)
