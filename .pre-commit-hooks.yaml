- id: slurmkit-lint
  name: slurmkit lint
  description: Find faults in Slurm job scripts.
  entry: slurmkit lint --only-jobs
  language: python
  types: [text]
  require_serial: true
