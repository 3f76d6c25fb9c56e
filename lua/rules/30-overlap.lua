-- From 20.11 a step holds its resources, and later steps wait for them. --overlap lets a step share instead.
local use = ...

local function reason(job, process, site)
  -- Before 22.05 both steps must overlap, so a shell has to even when its srun creates the job.
  if not job.is_step then return job:any("pty") and "it has --pty" end
  return job:runs_beside()
    or (process.inside_step_of(job:get("jobid")) and "it would wait for the step that started it")
    or (site.overlap == "whole-job" and not use("smaller_than_job")(job, process) and "it asks for the whole job")
    or (site.overlap == "all" and "the site overlaps all steps")
end

local function run(job, process, site)
  if job:any("overlap", "interactive", "external-launcher") then return end
  -- Slurm refuses the pair, also across the components of a heterogeneous step.
  if job:any("exclusive") or job:typed("^%-%-exclus") then return end
  local why = reason(job, process, site)
  if not why then return end
  job:write("overlap", true, why)
  -- With memory per CPU, Slurm fails an overlapping step while another holds the job's memory; before 22.05 it
  -- waits instead. --mem=0 may use all of that memory and reserves none.
  local inherits_memory = job:any("mem-per-cpu") or (site.quirks.overlap_shares_only_cpus and job:any("mem"))
  if job.is_step and inherits_memory and not job:typed("^%-%-mem$", "^%-%-mem=", "^%-%-mem%-per") then
    job:write("mem", "0", "so that it needs no memory of its own")
  end
end

return { name = "overlap", level = "change", commands = { "srun", "step" }, run = run }
