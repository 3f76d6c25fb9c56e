repo:
  namespace: slurmkit
  api: v2.0
