-- srun in 22.05 and 23.02 does not inherit the job's -c. Pass it on where the step still starts the same tasks.

-- How many tasks of this size fit on the job's smallest `wanted` nodes, and on its very smallest.
local function room(runs, each, wanted)
  table.sort(runs, function(a, b) return a.cpus < b.cpus end)
  local tasks = 0
  for _, alike in ipairs(runs) do
    local nodes = math.min(alike.nodes, wanted)
    tasks, wanted = tasks + nodes * math.floor(alike.cpus / each), wanted - nodes
  end
  return tasks, math.floor(runs[1].cpus / each)
end

local function run(job, process)
  local each, runs = process.number("SLURM_CPUS_PER_TASK") or 1, process.job_cpus()
  if each < 2 or #runs == 0 or job:any("cpus-per-task", "cpus-per-gpu") then return end
  if job:is_plumbing() or job:is_heterogeneous() or job:get("jobid") ~= os.getenv("SLURM_JOB_ID") then return end
  local nodes = job:number("nodes") or process.number("SLURM_JOB_NUM_NODES") or 1
  local tasks, per_node = job:number("ntasks"), job:number("ntasks-per-node")
  local fit, fit_on_node = room(runs, each, math.min(nodes, tasks or nodes))
  if (tasks or 1) > fit or (per_node or 1) > fit_on_node then
    return job.trace("left alone: the job has no room for these tasks with -c " .. each)
  elseif not tasks and not per_node and room(runs, each, math.huge) ~= nodes then
    return job.trace("left alone: with -c and no -n, srun would start more tasks")
  elseif job:any("exact", "exclusive") and fit_on_node == 1 and job:typed("^%-n", "^%-%-ntasks") then
    return job.trace("left alone: with -c " .. each .. ", steps that run together would run in turn")
  end
  job:write("cpus-per-task", tostring(each), "the job's -c")
end

return {
  name = "cpus_per_task",
  level = "change",
  commands = { "step" },
  releases = "srun_ignores_job_cpus_per_task",
  run = run,
}
