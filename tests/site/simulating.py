import os

from slurmkit.site.sandbox import LUA_VERSIONS
from slurmkit.site.simulator import Simulator, Submission


def simulate(lua, words, environ, release, *, files=None, lua_version=LUA_VERSIONS[0]):
    """Return what the filter does to one command of the current user's."""
    submission = Submission(words, environ, directory=os.path.abspath("."), files=files or {})
    return Simulator(lua, release, lua_version, environ).submit(submission)
