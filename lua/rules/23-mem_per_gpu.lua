-- Slurm 20.11 sets no memory limit from this option.
local function run(job)
  if not job:any("mem-per-gpu") then return end
  return "--mem-per-gpu does not work on Slurm 20.11", "ask with --mem or --mem-per-cpu"
end

return {
  name = "mem_per_gpu",
  level = "warn",
  commands = { "sbatch", "salloc", "srun" },
  releases = "mem_per_gpu_sets_no_limit",
  run = run,
}
