-- Slurm does not say that these conflict. By release, it drops one or the other, or fails with an unrelated error.
local function run(job, _, site)
  if job:get("gres") ~= "none" then return end
  local option = job:any("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "gpus-per-socket")
  -- Where --gres=none wins over what the step inherited, it does just what the user meant.
  local matters = not job.is_step or job:typed("^%-%-gpus", "^%-G")
  option = option or ((matters or site.quirks.gres_none_loses_to_gpus_per_node) and job:any("gpus-per-node"))
    or ((matters or site.quirks.gres_none_loses_to_gpus) and job:any("gpus", "gpus-per-task"))
  if not option then return end
  return "--gres=none beside --" .. option .. ": Slurm will ignore one of them, or fail",
    job.is_step and "for a step without GPUs use `slurmkit side -- COMMAND`; otherwise drop --gres=none"
      or "drop one of the two"
end

return { name = "gres_none_with_gpus", level = "warn", commands = { "sbatch", "salloc", "srun", "step" }, run = run }
