-- Rendered only for 20.11, which sets no memory limit from this option.
return function(request)
  if request.is_step or not request:any("mem-per-gpu") then return end
  return "--mem-per-gpu does not work on Slurm 20.11", "ask with --mem or --mem-per-cpu"
end
