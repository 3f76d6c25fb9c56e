"""Generated values for the options that a site may set."""

import random
import re

from slurmkit.site.config.settable import OPTIONS
from tests.lint.generated import TEXT, VALUES_OF, mutated

_CLASSES = {"%d": "0-9", "%a": "A-Za-z", "%l": "a-z", "%w": "A-Za-z0-9"}
_CHARACTERS = [chr(code) for code in range(32, 127)]


def fitting(pattern, rng):
    """Return a random text that fits one of the Lua patterns in OPTIONS."""
    text = ""
    for item, repeat in re.findall(r"(%.|\[[^]]*\]|.)([?*+]?)", pattern):
        regex = re.sub("%.", lambda escape: _CLASSES.get(escape[0], re.escape(escape[0][1])), item)
        choices = [one for one in _CHARACTERS if re.fullmatch(regex if item[0] == "[" else f"[{regex}]", one)]
        text += "".join(rng.choices(choices, k=rng.randint(repeat in ("", "+"), 1 if repeat in ("", "?") else 3)))
    return text


def typed(seed):
    """Yield (option, value) as people type them, right or wrong."""
    rng = random.Random(seed)
    for name in (name for name, form in OPTIONS.items() if form.patterns):
        for value in VALUES_OF.get(name, [*rng.sample(TEXT.split(), 2), "a b"]):
            yield from ((name, value), (name, mutated(value, rng)))


def computed(seed, tries):
    """Yield (option, value) for each Lua pattern."""
    rng = random.Random(seed)
    for name, form in OPTIONS.items():
        yield from ((name, fitting(pattern, rng)) for pattern in form.patterns for _ in range(tries))
