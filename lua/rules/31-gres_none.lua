-- Keep the job's GPUs from steps that do not need them.

-- An option that srun took from the job, and beside which --gres=none is ignored or fails the step.
-- Lua cannot unset an option.
local function obstacle(job, quirks)
  return job:any("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "ntasks-per-tres", "gpus-per-socket")
    or (quirks.gres_none_loses_to_gpus_per_node and job:any("gpus-per-node"))
    or (quirks.gres_none_loses_to_gpus and job:any("gpus", "gpus-per-task"))
end

local function run(job, process, site)
  if job:is_plumbing() or job:is_heterogeneous() or process.job_gpus() == 0 then return end
  if job:any("gres") or job:typed("^%-%-gpu", "^%-G", "^%-%-.*%-per%-gpu", "^%-%-tres", "^%-%-accel") then
    return
  end
  local helper = job:helper()
  local per_task = job:any("gpus-per-task") or (job:get("tres-per-task") or ""):find("gres")
  if not helper and (site.gres_none ~= "unrequested" or per_task) then return end
  local inherited = obstacle(job, site.quirks)
  if inherited then return job.trace("left alone: --gres=none does not work beside the job's --" .. inherited) end
  local why = helper and helper .. " is a helper" or "the step asked for no GPU"
  job:write("gres", "none", why)
  return "this step runs without GPUs, because " .. why .. ". To keep them, give srun --gres=gpu:N"
end

return { name = "gres_none", level = "change", commands = { "step" }, run = run }
