"""The shell code of `slurmkit usage --trap`, which adds the report to a script's EXIT trap."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

# The report needs these as they were, whatever `module purge` or `conda activate` does later.
_KEPT = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")

# The script's own trap runs first, so that the report neither delays it nor leaves its work out. It sees the script's
# $?, and `&& :` keeps `set -e` from ending the trap there. If the traps cannot be listed, they are left alone.
_CODE = r"""
_slurmkit_report() {
  [ -z "${_slurmkit_reported-}" ] || return 0
  _slurmkit_reported=1
  (cd / && @REPORT@ --exit-status "$1") || :
}
_slurmkit_note() {
  case $2 in EXIT) _slurmkit_own=$1 ;; *TERM) _slurmkit_traps_term=1 ;; esac
}
_slurmkit_report_before_exit() {
  [ -z "${BASH_VERSION-}" ] || shopt -qo posix || eval 'exit() {
    _slurmkit_status=${1:-$_slurmkit_status}
    [ "$BASHPID" != $$ ] || _slurmkit_report "$_slurmkit_status"
    builtin exit "$_slurmkit_status"
  }'
}
_slurmkit_own= _slurmkit_traps_term=${BASH_VERSION-}
if _slurmkit_list=$(command -p mktemp || command -p mktemp -p /tmp) && { trap && echo :; } >|"$_slurmkit_list"; then
  eval "$(command -p sed 's/^trap -- /_slurmkit_note /' "$_slurmkit_list")"
  trap '_slurmkit_status=$?; _slurmkit_report_before_exit; (exit "$_slurmkit_status") && :
'"$_slurmkit_own"'
_slurmkit_report "$_slurmkit_status"' EXIT
  [ -n "$_slurmkit_traps_term" ] || trap 'exit 143' TERM
fi
command -p rm -f "$_slurmkit_list" || :
"""


def trap_code(command: Sequence[str], environ: Mapping[str, str]) -> str:
    """Return code for `eval` in sh or bash, which runs `command` as the script ends and never changes its status."""
    settings = (f"export {name}={shlex.quote(environ[name])}" if name in environ else f"unset {name}" for name in _KEPT)
    return _CODE.replace("@REPORT@", " && ".join([*settings, f"exec {shlex.join(command)}"]))
