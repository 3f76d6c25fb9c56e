#!/bin/bash
# For root, on a lab cluster that has accounting: start the cluster "other", with the one node m1, on the same slurmdbd.
set -e
mkdir -p /etc/slurm2 /var/spool/slurm2/m1
cp /etc/slurm/{cgroup,gres}.conf /etc/slurm2/
sed -e 's/ClusterName=lab/ClusterName=other/; s#/var/spool/slurm#&2#; s#slurmctld\.\(pid\|log\)#other-&#' \
  -e 's/n\[1-4\]/m1/g; s/Port=\[[0-9-]*\]/Port=17010/; s/ports=12000-12099/ports=12100-12199/' \
  /etc/slurm/slurm.conf >/etc/slurm2/slurm.conf
echo SlurmctldPort=6827 >>/etc/slurm2/slurm.conf
sacctmgr -i add cluster other >/dev/null
SLURM_CONF=/etc/slurm2/slurm.conf slurmctld
SLURM_CONF=/etc/slurm2/slurm.conf slurmd -N m1
until [[ $(sinfo -M other -h -o %t 2>/dev/null) == *idle ]]; do sleep 0.2; done
