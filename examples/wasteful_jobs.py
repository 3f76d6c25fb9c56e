"""Print a line for each finding, as for a cron job. Arguments go to `slurmkit top`: try --cluster --window 60."""

import json
import subprocess
import sys

done = subprocess.run(["slurmkit", "top", "--json", *sys.argv[1:]], stdout=subprocess.PIPE, timeout=3600, check=False)
if done.returncode > 1:  # 1 only says that there are findings
    sys.exit(done.returncode)
for row in json.loads(done.stdout)["jobs"]:
    for finding in row["findings"]:
        print(row["job_id"], row["user"], row["node"], f"{finding['kind']}: {finding['message']}")
