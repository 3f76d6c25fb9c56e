-- From 20.11 a step holds its resources, and later steps wait for them. --overlap lets a step share instead.
local use = ...
local WOULD_WAIT = "it would wait for the step that started it"

local function reason(job, process, site, would_wait)
  -- Before 22.05 both steps must overlap, so a shell has to even when its srun creates the job.
  if not job.is_step then return job:any("pty") and "it has --pty" end
  return job:runs_beside()
    or (would_wait and (would_wait ~= "memory" or job:typed("^%-%-mem%-per")) and WOULD_WAIT)
    or (site.overlap == "whole-job" and not use("smaller_than_job")(job, process) and "it asks for the whole job")
    or (site.overlap == "all" and "the site overlaps all steps")
end

local function overlap(job, process, site, is_inside)
  -- Slurm refuses the pair, also across the components of a heterogeneous step.
  if job:any("exclusive") or job:typed("^%-%-exclus") then return end
  local would_wait = is_inside and use("nested").would_wait(job)
  local why = reason(job, process, site, would_wait)
  if why then job:write("overlap", true, why) end
  -- With memory per CPU, Slurm fails an overlapping step while another holds the job's memory; before 22.05 it
  -- waits instead. --mem=0 may use all of that memory and reserves none.
  local inherits_memory = job:any("mem-per-cpu") or (site.quirks.overlap_shares_only_cpus and job:any("mem"))
  if why and job.is_step and inherits_memory and not job:typed("^%-%-mem$", "^%-%-mem=", "^%-%-mem%-per") then
    job:write("mem", "0", "so that it needs no memory of its own")
  elseif would_wait and not job:typed("^%-%-mem%-per") and (not why or site.quirks.overlap_shares_only_cpus) then
    job:write("mem", "0", WOULD_WAIT)
  end
end

local function run(job, process, site)
  if job:any("interactive") then return end
  local shares_already = job:any("overlap", "external-launcher")
  local is_inside = job.is_step and process.inside_step_of(job:get("jobid"))
  if not shares_already then overlap(job, process, site, is_inside) end
  use("nested").mark(job, is_inside)
end

return { name = "overlap", level = "change", commands = { "srun", "step" }, run = run }
