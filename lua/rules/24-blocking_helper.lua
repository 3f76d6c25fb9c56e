-- Before 22.05, --overlap shares just CPUs, and just with steps that overlap too.
local function run(job, process)
  if not (job:helper() or (job:any("resv-ports") and process.in_background())) then return end
  return "before Slurm 22.05 this step can block the job's other steps, even with --overlap",
    "start it with `slurmkit side -- COMMAND` instead of srun"
end

return {
  name = "blocking_helper",
  level = "warn",
  commands = { "step" },
  releases = "overlap_shares_only_cpus",
  run = run,
}
