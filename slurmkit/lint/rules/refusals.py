"""What sbatch refuses for its form, and the options that srun will refuse once the job has waited its turn."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from slurmkit.findings import Finding
from slurmkit.lint.catalog import Position, brief, finding
from slurmkit.lint.parse.header import GivenOption, Header, StrayWords, last_uses, values_of
from slurmkit.lint.parse.script import JobScript, SrunCall, is_hidden
from slurmkit.lint.spelling import CURLY_QUOTES, option_meant, value_meant
from slurmkit.notation.combinations import clashes, clashes_across
from slurmkit.notation.directives import Word
from slurmkit.notation.options import Fault, OptionUse, long_matches, options_of, parse_command_line
from slurmkit.notation.releases import RELEASES, Release
from slurmkit.notation.values import COUNTS, DURATIONS, JUDGED_LAST, SIZES, form_of, is_valid

SHELL_EXPANSION = re.compile(r"\$[{(A-Za-z_\d]|`")
PLACEHOLDER = re.compile(r"<[A-Za-z]|\{\{")
PLACEHOLDER_FIX = "put your own value in its place"
_INSTEAD_OF_PBS = {
    "-l": "write --time, --mem, --nodes or --cpus-per-task, each with its own value",
    "-j": "take it out; without --error, both streams go to one file",
}


def _with_rest(name: str, word: Word) -> str:
    _, equals, value = word.text.partition("=")
    return brief(f"--{name}{equals}{value}")


def _long_option_with_one_dash(word: Word, release: Release) -> str | None:
    name = word.text[1:].partition("=")[0]
    return name if name in options_of("sbatch", release) else None


def _one_dash(word: Word, name: str) -> Finding:
    message = f"with one dash, sbatch reads {brief(word.text)} as the option -{name[0]}"
    return finding("one_dash", word, message, f"write {_with_rest(name, word)}")


def why_unknown(name: str, command: str, release: Release) -> str | None:
    """Say which other release or command has this option, if any does."""
    if having := [other for other in RELEASES if name in options_of(command, other)]:
        return f"it came with Slurm {having[0]}" if release < having[0] else f"Slurm {having[-1]} was the last with it"
    others = [other for other in ("sbatch", "srun", "salloc") if name in options_of(other, release)]
    return f"it is an option of {others[0]}" if others else None


def _unknown_option(word: Word, use: OptionUse, release: Release) -> Finding:
    message, name = f"sbatch has no option {brief(use.typed)}", word.text.lstrip("-").partition("=")[0]
    if reason := why_unknown(name, "sbatch", release):
        return finding("unknown_option", word, f"{message} on Slurm {release}: {reason}", "take it out")
    if (start := name.partition(":")[0]) != name and start in options_of("sbatch", release):
        return finding("unknown_option", word, message, f"write {brief(word.text.replace(':', '=', 1))}")
    if use.typed in _INSTEAD_OF_PBS:
        return finding("unknown_option", word, f"{message}: it is PBS's", _INSTEAD_OF_PBS[use.typed])
    if len(name) > 1 and (meant := option_meant(name, "sbatch", release)):
        return finding("unknown_option", word, message, f"write {_with_rest(meant, word)}")
    fix = "take it out"
    if word.text.startswith("--"):
        fix += f". If a plugin at your site adds it, run lint with --plugin-option={brief(name)}"
    return finding("unknown_option", word, message, fix)


def _ambiguous_option(word: Word, use: OptionUse, release: Release) -> Finding:
    names = long_matches(use.typed[2:], options_of("sbatch", release))
    listed = ", ".join(f"--{name}" for name in names[:6]) + (" and more" if len(names) > 6 else "")
    meant = option_meant(use.typed, "sbatch", release) or names[0]
    fix = f"write the whole name, such as {_with_rest(meant, word)}"
    return finding("ambiguous_option", word, f"{use.typed} is the start of several options: {listed}", fix)


def _missing_value(given: GivenOption, release: Release) -> Finding:
    form = form_of(given.name, release)
    fix = f"give it one, as in {given.with_value(form.example if form else 'VALUE')}"
    return finding("missing_value", given, f"{given.typed} needs a value", fix)


def _fault(word: Word, use: OptionUse, release: Release) -> Finding:
    if name := _long_option_with_one_dash(word, release):
        return _one_dash(word, name)
    if use.fault == Fault.AMBIGUOUS:
        return _ambiguous_option(word, use, release)
    if not use.option:
        return _unknown_option(word, use, release)
    if use.fault == Fault.NEEDS_VALUE:
        return _missing_value(GivenOption(use.option.name, use.typed, None, word), release)
    return finding("bad_value", word, f"{use.typed} takes no value", f"write {use.typed} alone")


def value_fix(given: GivenOption, release: Release) -> str:
    form = form_of(given.name, release)
    assert form and given.value is not None
    if meant := value_meant(given.name, given.value, release):
        return f"write {given.with_value(meant)}"
    if PLACEHOLDER.match(given.value):
        return f"{PLACEHOLDER_FIX}, as in {given.with_value(form.example)}"
    choices = f"; its words are {', '.join(form.words)}" if form.words else ""
    return f"write it like {given.with_value(form.example)}{choices}"


def _bad_value(given: GivenOption, release: Release) -> Finding:
    assert given.value is not None
    if name := _long_option_with_one_dash(given.word, release):
        return _one_dash(given.word, name)
    if not given.value or (given.next_word and re.match("--?[A-Za-z]", given.value)):
        return _missing_value(given, release)
    if SHELL_EXPANSION.search(given.value):
        message = f"sbatch refuses {given}, since it expands no variable in an #SBATCH line"
        fix = f"write the value out, or give the option on the command line: sbatch {given} SCRIPT"
        return finding("bad_value", given, message, fix)
    return finding("bad_value", given, f"sbatch refuses the value in {given}", value_fix(given, release))


def _stray_fix(stray: StrayWords, release: Release) -> str:
    known, texts = options_of("sbatch", release), [word.text for word in stray.words]
    name = texts[0].partition("=")[0]
    if texts[0] in ("-", "--"):
        return "take out the space after the dash" if len(texts) > 1 else "take it out"
    if name in known and ("=" in texts[0] or not stray.after):
        return f"write --{brief(' '.join(texts))}"
    if not (given := stray.after):
        return "put # before a comment, and dashes before an option"
    if given.value is None:
        takes_value = known[given.name].takes_value
        return f"write --{given.name}={brief(texts[0])}" if takes_value else "take it out, or put # before a comment"
    if PLACEHOLDER.match(given.value):
        return f"{given.typed} still has a template's placeholder; {PLACEHOLDER_FIX}"
    if texts[0].startswith(("(", "/", "%", "!", "<", ";")) or given.value.endswith(";"):
        return "put # before a comment"
    is_list = given.value.endswith((",", ":")) or texts[0].startswith((",", ":"))
    joined = "".join([given.value, *texts]) if is_list else " ".join([given.value, *texts]).strip(CURLY_QUOTES)
    if is_valid(given.name, joined, release) and (is_list or not form_of(given.name, release)):
        return f"write {given.with_value(joined)}, or put # before a comment"
    meant = value_meant(given.name, joined, release)
    return f"write {given.with_value(meant)}" if meant else "put # before a comment"


def _stray_word(stray: StrayWords, release: Release) -> Finding:
    if stray.after and (name := _long_option_with_one_dash(stray.after.word, release)):
        return _one_dash(stray.after.word, name)
    message = f"{brief(stray.words[0].text)!r} is neither an option nor the value of one"
    return finding("stray_word", stray.words[0], message, _stray_fix(stray, release))


def _unreadable(word: Word) -> Finding:
    if word.text.startswith(":"):
        fix = "take out the colon, or the space before it. The line `#SBATCH hetjob` starts a job's next component"
        return finding("stray_word", word, "sbatch refuses a word that starts with a colon", fix)
    fix = "close it, or put a backslash before it"
    return finding("unmatched_quote", word, f"a quote in {brief(word.text)} is never closed", fix)


def _check_component(component: list[GivenOption], release: Release) -> Iterator[Finding]:
    last, valid = last_uses(component), []
    for given in component:
        is_hidden = given.name in JUDGED_LAST and last[given.name] is not given
        if given.value is None or is_valid(given.name, given.value, release):
            valid.append(given)
        elif not is_hidden:
            yield _bad_value(given, release)
    for clash in clashes(values_of(valid), release):
        latest = max((last[name] for name in clash.options if name in last), key=lambda given: given.word[1:])
        yield finding("conflicting_options", latest, clash.reason, clash.fix)


def check_header(header: Header, release: Release) -> list[Finding]:
    """Find what sbatch refuses in a header. A line gets only its first fault, since the rest may be misread."""
    findings = [_unreadable(word) for word in header.unreadable]
    if not findings and any(given.name == "autocomplete" for given in header.all_given()):
        return []  # sbatch answers that and ends, with no error
    findings += [_fault(word, use, release) for word, use in header.faults]
    # In `--gres=gpu: 2` the space is at fault, and not the value before it.
    split_values = (stray for stray in header.strays if stray.after and (stray.after.value or "").endswith(":"))
    findings += [_stray_word(stray, release) for stray in split_values]
    for component in header.components:
        findings += _check_component(component, release)
    for index, clash in clashes_across([values_of(component) for component in header.components]):
        given = last_uses(header.components[index])[clash.options[0]]
        findings.append(finding("conflicting_options", given, clash.reason, clash.fix))
    findings += [_stray_word(stray, release) for stray in header.strays]
    return list({found.line: found for found in reversed(findings)}.values())


def with_old_prefix_explained(found: Finding, lines: list[str]) -> Finding:
    """A line such as `#SLURM_NTASKS=4` is meant as a comment."""
    if found.kind != "stray_word" or not lines[(found.line or 1) - 1].startswith("#SLURM"):
        return found
    return replace(found, fix="sbatch reads a line that starts with #SLURM as a directive, so put a space after the #")


def check_shebang(text: str) -> Iterator[Finding]:
    if text.startswith("#!"):
        return
    if later := re.search(r"^[ \t]*(#!/\S+)", text, re.M):
        fix = f"move {brief(later[1])} to the very start of the file"
    else:
        fix = "make #!/bin/bash the first line"
    yield finding("no_shebang", Position(), "sbatch refuses a script that does not start with #!", fix)


def misread_long_options(header: Header, release: Release) -> Iterator[Finding]:
    """Find long options with one dash that sbatch accepts: -partition=gpu asks for the partition "artition=gpu"."""
    for given in header.all_given():
        if name := _long_option_with_one_dash(given.word, release):
            yield _one_dash(given.word, name)


_SAME_AS_IN_SBATCH = frozenset(f"{COUNTS} {SIZES} {DURATIONS}".split())
_SURELY_MISSPELT = 0.85  # anything less like a known option may be a plugin's


def _unknown_options(step: SrunCall, release: Release) -> Iterator[Finding]:
    for word in parse_command_line("srun", step.command.words[1:], release)[0].not_understood[:1]:
        name = word.removeprefix("--").partition("=")[0]
        if not word.startswith("--") or is_hidden(name) or not name.isascii():
            continue
        message = f"srun has no option --{brief(name)}"
        if reason := why_unknown(name, "srun", release):
            yield finding("bad_step_option", step.command, f"{message} on Slurm {release}: {reason}", "take it out")
        elif (meant := option_meant(name, "srun", release, _SURELY_MISSPELT)) and meant != name:
            yield finding("bad_step_option", step.command, message, f"write --{meant}")


def bad_step_options(script: JobScript) -> Iterator[Finding]:
    for step in script.steps:
        yield from _unknown_options(step, script.release)
        for name, value in step.options.items():
            if name == "ntasks" and "-np" in step.command.words and value == "p":
                yield finding("bad_step_option", step.command, "-np is an option of mpirun, not of srun", "write -n")
            elif name in _SAME_AS_IN_SBATCH and not is_hidden(value) and not is_valid(name, value, script.release):
                given = GivenOption(name, f"--{name}", value, step.command.typed[0])
                message = f"srun refuses the value in {given}"
                yield finding("bad_step_option", step.command, message, value_fix(given, script.release))
