-- srun in 22.05 and 23.02 does not inherit the job's -c. Pass it on where the step still starts the same tasks.

-- How many tasks of this size fit on the job's smallest `wanted` nodes, and on its very smallest.
local function room(runs, each, wanted)
  table.sort(runs, function(a, b) return a.cpus < b.cpus end)
  local tasks = 0
  for _, run in ipairs(runs) do
    local nodes = math.min(run.nodes, wanted)
    tasks, wanted = tasks + nodes * math.floor(run.cpus / each), wanted - nodes
  end
  return tasks, math.floor(runs[1].cpus / each)
end

return function(request, process)
  local each, runs = process.number("SLURM_CPUS_PER_TASK") or 1, process.job_cpus()
  if not request.is_step or each < 2 or #runs == 0 or request:any("cpus-per-task", "cpus-per-gpu") then return end
  if request:is_plumbing() or request:is_heterogeneous() or request:get("jobid") ~= os.getenv("SLURM_JOB_ID") then
    return
  end
  local nodes = request:number("nodes") or process.number("SLURM_JOB_NUM_NODES") or 1
  local tasks, per_node = request:number("ntasks"), request:number("ntasks-per-node")
  local fit, fit_on_node = room(runs, each, math.min(nodes, tasks or nodes))
  if (tasks or 1) > fit or (per_node or 1) > fit_on_node then
    return request.trace("left alone: the job has no room for these tasks with -c " .. each)
  elseif not tasks and not per_node and room(runs, each, math.huge) ~= nodes then
    return request.trace("left alone: with -c and no -n, srun would start more tasks")
  elseif request:any("exact", "exclusive") and fit_on_node == 1 and request:typed("^%-n", "^%-%-ntasks") then
    return request.trace("left alone: with -c " .. each .. ", steps that run together would run in turn")
  end
  request:set("cpus-per-task", tostring(each), "the job's -c")
end
