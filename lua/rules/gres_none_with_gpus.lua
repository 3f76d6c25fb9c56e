-- Slurm does not say that these conflict. By release, it drops one or the other, or fails with an unrelated error.
return function(request, _, site)
  if request:get("gres") ~= "none" then return end
  local option = request:any("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "gpus-per-socket")
  -- Where --gres=none wins over what the step inherited, it does just what the user meant.
  local matters = not request.is_step or request:typed("^%-%-gpus", "^%-G")
  option = option or ((matters or site.quirks.gres_none_loses_to_gpus_per_node) and request:any("gpus-per-node"))
    or ((matters or site.quirks.gres_none_loses_to_gpus) and request:any("gpus", "gpus-per-task"))
  if not option then return end
  return "--gres=none beside --" .. option .. ": Slurm will ignore one of them, or fail",
    request.is_step and "for a step without GPUs use `slurmkit side -- COMMAND`; otherwise drop --gres=none"
      or "drop one of the two"
end
