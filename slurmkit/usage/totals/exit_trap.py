"""The shell code of `slurmkit usage --trap`, which adds the report to a script's EXIT trap."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

# The report needs these as they were, whatever `module purge` or `conda activate` does later.
_KEPT = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")

# The script's own trap runs first, so that the report neither delays it nor leaves its work out. It sees the script's
# $?, and `&& :` keeps `set -e` from ending the trap there. If the traps cannot be listed, they are left alone.
#
# A trap for a signal would wait for the script's foreground command, so none is set. bash runs its EXIT trap as a
# signal kills it, but with the $? of its last command. So a subshell signals itself to tell. Normally it dies after
# that `kill` has complained of `none`. One of a dying bash dies at once, or before bash 5.2 survives.
# sh runs no EXIT trap on a signal, and so gives no report then.
#
# Under `set -e`, a failure in the script's own trap ends the shell. In bash, a trap for ERR reports before that.
_CODE = r"""
_slurmkit_report() {
  [ -z "${_slurmkit_reported-}" ] || return 0
  _slurmkit_reported=1
  ! _slurmkit_is_dying || set -- 128
  (cd / && @REPORT@ --exit-status "$1") || :
}
_slurmkit_note() {
  case $2 in EXIT) _slurmkit_own=$1 ;; ERR) _slurmkit_on_error=$1 ;; esac
}
_slurmkit_is_dying() {
  [ -n "${BASHPID-}" ] || return 1
  case $(trap - ERR DEBUG; trap : EXIT; builtin kill -s VTALRM "$BASHPID" none 2>&1; echo survived) in
    "" | *survived) return 0 ;;
    *) return 1 ;;
  esac
} 2>/dev/null
_slurmkit_report_on_error() {
  _slurmkit_error=$?
  case $- in *e*) [ "$BASHPID" != $$ ] || _slurmkit_report "$_slurmkit_error" ;; esac
  return "$_slurmkit_error"
}
_slurmkit_report_before_exit() {
  [ -z "${BASH_VERSION-}" ] || shopt -qo posix || eval 'exit() {
    _slurmkit_status=${1:-$_slurmkit_status}
    [ "$BASHPID" != $$ ] || _slurmkit_report "$_slurmkit_status"
    builtin exit "$_slurmkit_status"
  }'
}
_slurmkit_own= _slurmkit_list=
if [ "$(exec /bin/sh -c 'echo $PPID')" != $$ ]; then
  echo 'slurmkit: There will be no report, as `usage --trap` is in a subshell. Move it to the top of the script.' >&2
elif _slurmkit_list=$(command -p mktemp 2>/dev/null || command -p mktemp -p /tmp) &&
  { trap && echo :; } >|"$_slurmkit_list"; then
  eval "$(command -p sed 's/^trap -- /_slurmkit_note /' "$_slurmkit_list")"
  trap '_slurmkit_status=$?; _slurmkit_report_before_exit
if [ -n "${BASHPID-}" ]; then
  _slurmkit_on_error=$(trap -p ERR)
  if [ -n "$_slurmkit_on_error" ]; then eval "_slurmkit_note ${_slurmkit_on_error#trap -- }"; fi
  case $_slurmkit_on_error in "" | -) _slurmkit_on_error=; set -E ;; esac
  trap "_slurmkit_report_on_error && :
$_slurmkit_on_error" ERR
fi
(exit "$_slurmkit_status") && :
'"$_slurmkit_own"'
_slurmkit_report "$_slurmkit_status"' EXIT
fi
[ -z "$_slurmkit_list" ] || command -p rm -f "$_slurmkit_list" || :
"""


def trap_code(command: Sequence[str], environ: Mapping[str, str]) -> str:
    """Return code for `eval` in sh or bash, which runs `command` as the script ends and never changes its status."""
    settings = (f"export {name}={shlex.quote(environ[name])}" if name in environ else f"unset {name}" for name in _KEPT)
    return _CODE.replace("@REPORT@", " && ".join([*settings, f"exec {shlex.join(command)}"]))
