# shellcheck shell=sh disable=SC2154
# What a site's package does on each machine. site_package.py sets the variables that are not set here.
#
# The package manager owns no file that Slurm needs, since it would delete them, and keep their old time stamps.
# These functions copy the files in, each in one step, and never delete one.
set -eu
umask 022
state=/var/lib/slurmkit-site
stamp='^-- slurmkit policy {'
our_line='^[[:blank:]]*(optional|required)[[:blank:]]+[^[:blank:]]*slurmkit-spank\.so([[:blank:]]|$)'

refuse() {
  echo "slurmkit-site: $1 Nothing was changed." >&2
  exit 1
}

digest() { sha256sum <"$1" | cut -d' ' -f1; }

same() { [ -f "$1" ] && [ -f "$2" ] && [ "$(digest "$1")" = "$(digest "$2")" ]; }

# put SOURCE TARGET. slurmctld loads its file again only if that is newer, in whole seconds, than the last one.
put() {
  if same "$1" "$2"; then return; fi
  moment=$(date +%s) before=$(stat -L -c %Y "$2" 2>/dev/null || echo 0) draft=$2.slurmkit-new
  [ "$moment" -gt "$before" ] || moment=$((before + 1))
  install -D -m 644 "$1" "$draft" || { rm -f "$draft" && exit 1; }
  touch -d "@$moment" "$draft"
  sync "$draft"
  mv -f "$draft" "$2"
}

# require_own_is_kept KIND LIVE DIGESTS. The package has the site's own Lua as the machine that built it had it.
require_own_is_kept() {
  fix="Give the machine that builds the package the same file, and build again."
  aside=${2%/*}/$1.site.lua
  if [ -s "$2" ] && ! grep -q -e "$stamp" "$2"; then
    case $3 in *"$(digest "$2")"*) ;; *) refuse "the package would stop the rules in $2. $fix" ;; esac
  elif [ -s "$aside" ] && [ -z "$3" ]; then
    refuse "the package would stop the rules in $aside. $fix"
  fi
}

# turn_on KIND LIVE. What a removal will need is saved first, since a later version may not have it.
turn_on() {
  aside=${2%/*}/$1.site.lua
  if [ -f "$home/$1.site.lua" ] && ! same "$home/$1.site.lua" "$aside"; then
    install -D -m 644 --backup=numbered "$home/$1.site.lua" "$aside"
  fi
  put "$home/$1.off.lua" "$state/$1.off.lua"
  put "$home/$1.lua" "$2"
  put "$home/$1.lua" "$state/$1.lua"
}

# turn_off KIND LIVE. A file that someone has replaced since is theirs, and stays.
turn_off() {
  if same "$state/$1.lua" "$2"; then put "$state/$1.off.lua" "$2"; fi
  rm -f "$state/$1.lua" "$state/$1.off.lua"
}

# register LINE. It takes the place of the plugin's line in plugstack.conf, or else comes last. An empty one removes it.
register() {
  file=$(realpath -m "$plugstack") pending=$1
  if [ -f "$file" ]; then
    while IFS= read -r text || [ -n "$text" ]; do
      if ! printf '%s\n' "$text" | grep -q -E "$our_line"; then
        printf '%s\n' "$text"
      elif [ -n "$pending" ]; then
        printf '%s\n' "$pending"
        pending=
      fi
    done <"$file"
  fi >"$state/plugstack.conf"
  [ -z "$pending" ] || printf '%s\n' "$pending" >>"$state/plugstack.conf"
  put "$state/plugstack.conf" "$file"
  rm "$state/plugstack.conf"
}

before_install() {
  for directory in "${cli_filter%/*}" "${job_submit%/*}" "${plugstack%/*}"; do
    [ ! -e "$directory" ] || [ -w "$directory" ] || refuse "$directory is read-only."
  done
  if other=$(grep -l -s -E "$our_line" "$plugstack".d/*.conf); then
    refuse "$other registers the plugin too. Take that line out."
  fi
  require_own_is_kept cli_filter "$cli_filter" "$own_cli_filter"
  if [ -n "$enforce" ]; then
    require_own_is_kept job_submit "$job_submit" "$own_job_submit"
  elif grep -q -s -e "$stamp.*\"digest\"" "$job_submit" && ! same "$state/job_submit.lua" "$job_submit"; then
    refuse "$job_submit has other rules, and the package does not enforce any. Run slurmkit policy uninstall."
  fi
}

# The controller's file goes live first and is taken away last, since it takes the filter's notes off the jobs.
after_install() {
  mkdir -p "$state"
  echo "$release" >"$state/release"
  [ -z "$enforce" ] || turn_on job_submit "$job_submit"
  turn_on cli_filter "$cli_filter"
  [ -n "$enforce" ] || turn_off job_submit "$job_submit"
  register "$line"
}

before_removal() {
  # rpm removes one release's package after it has installed the next one's.
  [ "$(cat "$state/release" 2>/dev/null)" = "$release" ] || return 0
  if grep -q -s -F "$home/" "$plugstack"; then register ""; fi
  turn_off cli_filter "$cli_filter"
  turn_off job_submit "$job_submit"
  rm -r "$state"
}
