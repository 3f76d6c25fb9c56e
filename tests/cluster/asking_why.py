"""Put jobs in a situation on a real cluster, and ask `slurmkit why` about them as their user."""

import json
import re
import shlex
import string

from tests.cluster import monitoring

MOST_REQUESTS = 5
SLEEP = "sleep 900"
ENDED = r"\A((COMPLETED|FAILED|CANCELLED|DEADLINE) .*\n)+\Z"
FOLLOWED = set()


def follows(*steps):
    """Mark a test as the one that follows those next steps."""
    FOLLOWED.update(steps)
    return lambda test: test


def check_verdict(verdict, ids, kind, never_starts, *phrases):
    """Each phrase is a pattern, and may name a scene's job."""
    text = "\n".join([verdict["summary"], *verdict["next_steps"], *verdict["evidence"]])
    text += "\n".join(["", *verdict["output"]["last_lines"]]) if verdict["output"] else ""
    assert (verdict["kind"], verdict["never_starts"]) == (kind, never_starts), text
    for phrase in phrases:
        assert re.search(phrase.format(**ids), text), text


class Scenes:
    def __init__(self, cluster):
        self.cluster, self.ids, self.submitted, self._verdicts = cluster, {}, {}, {}

    def submit(self, name, options, body="true", user="user1"):
        """`options` may name an earlier scene's job, as in afterok:{failed}."""
        line = f"sbatch --parsable -J {name} {options.format(**self.ids)} --wrap {shlex.quote(body)}"
        self.ids[name] = self.cluster.run(line, user=user).stdout.strip()

    def as_root(self, script):
        return self.cluster.run("set -e\n" + script.format(**self.ids), user="root").stdout

    def wait_until(self, name, pattern, seconds=60):
        """Until squeue's state and reason for the job match."""
        line = f"squeue -a -h -t all -j {self.ids[name]} -o '%T %r'"
        return monitoring.until(lambda: re.search(pattern, self.cluster.run(line, user="root").stdout), seconds)

    def ask(self, name, user="user1"):
        """The JSON report. Each question must keep within its share of the controller's requests."""
        count = (
            f'sdiag | awk \'$1 == "{user}" {{sub(/.*count:/, ""); print $1; found = 1}} END {{if (!found) print 0}}\''
        )
        why = f"runuser -u {user} -- slurmkit why --json {self.ids.get(name, name)}"
        before, *printed, after = self.cluster.run(f"set -e; {count}; {why}; {count}", user="root").stdout.splitlines()
        assert 1 <= int(after) - int(before) <= MOST_REQUESTS, name
        return json.loads("\n".join(printed))

    def report(self, name, user="user1", options=""):
        """As `ask`, where the question may run a step, or other questions are under way."""
        return json.loads(self.cluster.run(f"slurmkit why --json {self.ids[name]} {options}", user=user).stdout)

    def told(self, name, step, options=""):
        """That next step, which root must be given for the job or for one of its requeues."""
        report = self.report(name, "root", options)
        return blanks_of(
            step, [text for part in (report["verdict"], *report["requeues"]) for text in part["next_steps"]]
        )[0]

    def verdict(self, name):
        """As it was when first asked for."""
        if name not in self._verdicts:
            self._verdicts[name] = self.ask(name)["verdict"]
        return self._verdicts[name]

    def check(self, name, kind, never_starts, *phrases):
        check_verdict(self.verdict(name), self.ids, kind, never_starts, *phrases)

    def follow_advice(self, name, containing):
        """Run the suggested command that has these words, as the user."""
        commands = re.findall(r"`scontrol [^`]+`", " ".join(self.ask(name)["verdict"]["next_steps"]))
        self.cluster.run(next(command for command in commands if containing in command).strip("`"))

    def again(self, name, options="", script=None, before=""):
        """Submit a scene's job once more, in place of one that waits. Later options overrule its own."""
        self.cluster.run(f"scancel {self.ids[name]}", check=False)
        given, body = self.submitted[name]
        self.submit_script(name, f"{given} {options}", script or body, before=before)

    def submit_script(self, name, options, body="true", before=""):
        """As `submit`, under bash. `before` runs in the shell that submits it."""
        path = self.cluster.write(f"{name}.sh", body if body.startswith("#!") else f"#!/bin/bash\n{body}\n")
        line = f"{before}\nsbatch --parsable -J {name} {options.format(**self.ids)} {path}"
        self.ids[name], self.submitted[name] = self.cluster.run(line).stdout.strip(), (options, body)
        self._verdicts.pop(name, None)

    def output(self, name):
        return self.cluster.run(f"cat slurm-{self.ids[name]}.out").stdout

    def printed(self, name, step):
        """The blanks of that next step, which the job's verdict must have."""
        return blanks_of(step, self.verdict(name)["next_steps"])


def blanks_of(step, sentences):
    pattern, seen = "", set()
    for text, blank, _, _ in string.Formatter().parse(step.value):
        pattern += re.escape(text) + ("" if not blank else f"(?P={blank})" if blank in seen else f"(?P<{blank}>.*?)")
        seen.add(blank)
    found = next(filter(None, (re.fullmatch(pattern, sentence) for sentence in sentences)), None)
    assert found, f"{step.name} is not among {sentences}"
    return found


def commands_in(sentence):
    return re.findall(r"`([^`]+)`", sentence)
