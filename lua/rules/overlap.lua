-- From 20.11 a step holds its resources, and later steps wait for them. --overlap lets a step share instead.
local function reason(request, process, site)
  -- Before 22.05 both steps must overlap, so a shell has to even when its srun creates the job.
  if not request.is_step then return request:any("pty") and "it has --pty" end
  return request:runs_beside()
    or (process.inside_step_of(request:get("jobid")) and "it would wait for the step that started it")
    or (site.overlap == "whole-job" and not site.smaller_than_job(request, process) and "it asks for the whole job")
    or (site.overlap == "all" and "the site overlaps all steps")
end

return function(request, process, site)
  if request.command ~= "srun" or request:any("overlap", "interactive", "external-launcher") then return end
  -- Slurm refuses the pair, also across the components of a heterogeneous step.
  if request:any("exclusive") or request:typed("^%-%-exclus") then return end
  local why = reason(request, process, site)
  if not why then return end
  request:set("overlap", true, why)
  -- With memory per CPU, Slurm fails an overlapping step while another holds the job's memory; before 22.05 it
  -- waits instead. --mem=0 may use all of that memory and reserves none.
  local inherits_memory = request:any("mem-per-cpu") or (site.quirks.overlap_shares_only_cpus and request:any("mem"))
  if request.is_step and inherits_memory and not request:typed("^%-%-mem$", "^%-%-mem=", "^%-%-mem%-per") then
    request:set("mem", "0", "so that it needs no memory of its own")
  end
end
