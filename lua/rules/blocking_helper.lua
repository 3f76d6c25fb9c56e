-- Rendered only before 22.05, where --overlap shares just CPUs, and just with steps that overlap too.
return function(request, process)
  if not request.is_step or not (request:helper() or (request:any("resv-ports") and process.in_background())) then
    return
  end
  return "before Slurm 22.05 this step can block the job's other steps, even with --overlap",
    "start it with `slurmkit side -- COMMAND` instead of srun"
end
