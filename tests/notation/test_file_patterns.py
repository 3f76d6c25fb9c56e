from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.file_patterns import expand_file_pattern

VALUES = {"j": 12, "x": "a%j"}


def test_patterns():
    patterns = ["%x-%j.out", "%4j", "%4x", "%99j", "%%j", "%q", "\\%j"]
    paths = ["a%j-12.out", "0012", "a%j", "0000000012", "%j", "%q", "%j"]
    assert [expand_file_pattern(pattern, VALUES) for pattern in patterns] == paths


@given(st.text().filter(lambda text: "\\" not in text))
def test_doubling_each_percent_sign_gives_the_text(text):
    assert expand_file_pattern(text.replace("%", "%%"), VALUES) == text
