import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.pool.run.commands import parse_commands
from slurmkit.textfile import decode

TEXTS = st.text(st.characters(exclude_characters="\r\0\ufeff", codec="utf-8")) | st.text("ab é\u2013Ã©\n#")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@given(text=TEXTS, ending=st.sampled_from(["\n", "\r\n", "\r"]))
def test_unicode_is_never_taken_for_something_else(encoding, text, ending):
    assert decode(text.replace("\n", ending).encode(encoding)) == text


@given(st.text("ab \n#éü€\u2013\u201c\u00a0", min_size=1))
def test_windows_1252_is_never_taken_for_latin_1(text):
    data = f"{text} é.".encode("cp1252")
    assert decode(data) == f"{text} é."


def test_windows_1252_and_bytes_that_fit_nothing():
    assert decode("Zürich \u2013 5 €".encode("cp1252")) == "Zürich \u2013 5 €"
    assert decode(b"a\x81\xffz") == "a\x81\xffz"


@given(st.binary().map(lambda data: data.translate(None, b"\0\n")))
def test_a_commands_bytes_reach_the_shell_unchanged(data):
    command = b"printf " + data + b" end"
    assert [one.command for one in parse_commands(command + b"\n", "f")] == [command]
