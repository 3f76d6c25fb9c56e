#!/bin/bash
# Inside the lab, as root: make each cause of a requeue happen. Prints "SCENE JOB" for each.
# Scenes on different nodes run at the same time.

submit() { runuser -u user1 -- sbatch --parsable -o /job/out-%j --open-mode=append "$@"; }
until_true() { for _ in {1..900}; do "$@" && return; sleep 0.2; done; echo "gave up on: $*" >&2; exit 1; }
is() { [[ $(squeue -h -t all -j "$1" -o %T) =~ $2 ]]; }
logged() { grep -qE "$1" /var/log/slurm/"${2:-slurmctld}".log; }
# shellcheck disable=SC2016  # for the job's shell
first_run_waits='[ "$SLURM_RESTART_COUNT" ] || { echo running; sleep 600; }'
waiting_job() { job=$(submit "$@" --wrap "$first_run_waits"); until_true grep -qs running "/job/out-$job"; }
finish() { # SCENE NODE
  until_true logged "Requeuing JobId=$job\b"
  sleep 2 # slurmd refuses a launch in the second in which it revoked the job's credential
  scontrol update nodename="$2" state=resume 2>/dev/null
  scontrol release "$job"
  scontrol update jobid="$job" starttime=now
  until_true is "$job" 'COMPLETED|FAILED'
  echo "$1 $job"
} 2> >(grep 'gave up' >&2)

on_n1() {
  waiting_job -w n1
  scontrol update nodename=n1 state=down reason=test
  finish down n1

  touch /job/fail-n1
  job=$(submit -w n1 --wrap true)
  finish prolog n1
}

on_n2() {
  waiting_job -w n2 --exclusive
  submit -p urgent -w n2 --wrap true >/dev/null
  finish preempted n2

  # shellcheck disable=SC2016
  job=$(submit -w n2 -a 3-4 --wrap '[ "$SLURM_RESTART_COUNT$SLURM_ARRAY_TASK_ID" != 3 ] || exit 42')_3
  finish exit n2

  waiting_job -w n2
  scontrol requeue "$job"
  finish by-hand n2
}

on_n3() {
  mv /var/spool/slurm/n3{,.away} && touch /var/spool/slurm/n3
  job=$(submit -w n3 --wrap true)
  until_true logged "Requeuing JobId=$job\b"
  rm /var/spool/slurm/n3 && mv /var/spool/slurm/n3{.away,}
  finish launch n3

  # The script vanishes unreported. The controller notices when slurmd next registers, if the job is old enough.
  waiting_job -w n3
  sleep 12
  pkill -KILL -f "^slurmstepd: .$job\.batch"
  kill "$(cat /run/slurmd-n3.pid)"
  until_true logged 'shutdown completing' slurmd-n3
  sleep 1
  unshare --uts sh -c 'hostname n3; slurmd -N n3'
  finish missing n3
}

on_n4() {
  # slurmd hangs, so the order to kill the script does not arrive, and the abandoned copy carries on.
  job=$(submit -w n4 --wrap "[ \"\$SLURM_RESTART_COUNT\" ] || {
    slurmkit guard; echo before \$?; until [ -e /job/abandoned ]; do sleep 0.2; done
    sleep 6; slurmkit guard; echo after \$?; }")
  until_true grep -qs before "/job/out-$job"
  kill -STOP "$(cat /run/slurmd-n4.pid)"
  scontrol update nodename=n4 state=down reason=test
  touch /job/abandoned
  until_true logged "\[$job\.batch\].*(done with|COMPLETE_BATCH)" slurmd-n4
  kill -CONT "$(cat /run/slurmd-n4.pid)"
  finish carried-on n4
}

in_the_cloud() {
  job=$(submit -p cloud --wrap true)
  until_true logged "equeue job JobId=$job\b"
  scancel "$job"
  echo "boot $job"
}

on_n1 &
on_n2 &
on_n3 &
on_n4 &
in_the_cloud &
wait
