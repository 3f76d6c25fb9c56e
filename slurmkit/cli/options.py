"""Options that several commands have."""

from __future__ import annotations

import sys
from datetime import datetime, timedelta

import click

from slurmkit.escaping import quoted
from slurmkit.host.users import login_name, user_id
from slurmkit.notation import whole_number
from slurmkit.notation.times import parse_moment

python_option = click.option(
    "--python", default=sys.executable, metavar="PATH", help="The Python that has slurmkit on other nodes."
)
clusters_option = click.option(
    "-M", "--clusters", metavar="NAME", help="The cluster to ask, as for squeue. Default: SLURM_CLUSTERS, or this one."
)


def parse_since(text: str) -> datetime:
    start = datetime(1970, 1, 1) + timedelta(seconds=parse_moment(text, datetime.now()))
    if start > datetime.now():
        raise click.BadParameter(f"{start} has not come yet.", param_hint="--since")
    return start


def parse_users(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Return login names, from names or ids that may have commas between them."""
    names = []
    for word in (word.strip() for value in values for word in value.split(",")):
        number = whole_number(word)
        name = word if user_id(word) is not None else number is not None and login_name(number)
        if not name:
            raise click.BadParameter(f"this machine has no user {quoted(word)}; give a login name or a UID.")
        names.append(name)
    return names
