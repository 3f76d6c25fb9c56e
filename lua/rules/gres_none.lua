-- Keep the job's GPUs from steps that do not need them.

-- An option that srun took from the job, and beside which --gres=none is ignored or fails the step.
-- Lua cannot unset an option.
local function obstacle(request, quirks)
  return request:any("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "ntasks-per-tres", "gpus-per-socket")
    or (quirks.gres_none_loses_to_gpus_per_node and request:any("gpus-per-node"))
    or (quirks.gres_none_loses_to_gpus and request:any("gpus", "gpus-per-task"))
end

return function(request, process, site)
  if not request.is_step or request:is_plumbing() or request:is_heterogeneous() or process.job_gpus() == 0 then
    return
  end
  if request:any("gres") or request:typed("^%-%-gpu", "^%-G", "^%-%-.*%-per%-gpu", "^%-%-tres", "^%-%-accel") then
    return
  end
  local helper = request:helper()
  local per_task = request:any("gpus-per-task") or (request:get("tres-per-task") or ""):find("gres")
  if not helper and (site.gres_none ~= "unrequested" or per_task) then return end
  local inherited = obstacle(request, site.quirks)
  if inherited then return request.trace("left alone: --gres=none does not work beside the job's --" .. inherited) end
  local why = helper and helper .. " is a helper" or "the step asked for no GPU"
  request:set("gres", "none", why)
  return "this step runs without GPUs, because " .. why .. ". To keep them, give srun --gres=gpu:N"
end
