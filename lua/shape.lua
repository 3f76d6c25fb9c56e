-- A job's nodes, tasks, CPUs, GPUs and memory, from whichever options it spelt them with. Each is a value of
-- ranges.lua. tests/cluster/test_facts.py holds them to what the controller records.
local use, site = ...
local values, ranges = use("values"), use("ranges")
local new, bounds, times = ranges.new, ranges.bounds, ranges.times
local MEMORY_VARIABLES = { mem = "_MEM_PER_NODE", ["mem-per-cpu"] = "_MEM_PER_CPU", ["mem-per-gpu"] = "_MEM_PER_GPU" }
local WHOLE_NODES = { exclusive = true, allocation = true, topo = true }

local function count(job, name)
  local number = job:number(name)
  if number and number > 0 then return number end
end

local function last_gpus(list) return values.gres_gpus(values.last_of_each_kind(list)) end

-- The GPUs in this option, if it has any. Their types go to `asked`.
local function gpus_of(job, asked, name, read)
  if not job:any(name) then return nil end
  local number, types = read(job:get(name))
  for _, kind in ipairs(types) do
    if kind ~= "" then asked.gpu_types[kind] = true end
  end
  if number > 0 then return number end
end

-- The counts that the options give outright.
local function read_options(job)
  local tres_per_task = job:get("tres-per-task") or ""
  local asked = {
    tasks = count(job, "ntasks"),
    tasks_per_node = count(job, "ntasks-per-node") or count(job, "tasks-per-node"),
    tasks_per_gpu = count(job, "ntasks-per-gpu") or count(job, "ntasks-per-tres"),
    cpus_per_task = count(job, "cpus-per-task") or tonumber(tres_per_task:match("cpu[:=](%d+)") or ""),
    cpus_per_gpu = count(job, "cpus-per-gpu"),
    cpus = job.least_cpus, -- which only a library or an update can ask for
    gpu_types = {},
  }
  asked.gpus = gpus_of(job, asked, "gpus", values.typed_gpus)
  asked.gpus_per_node = gpus_of(job, asked, "gres", last_gpus)
    or gpus_of(job, asked, "gpus-per-node", values.typed_gpus)
  asked.gpus_per_task = gpus_of(job, asked, "gpus-per-task", values.typed_gpus)
    or gpus_of(job, asked, "tres-per-task", values.gres_gpus)
  asked.gpus_per_socket = gpus_of(job, asked, "gpus-per-socket", values.typed_gpus)
  if not asked.tasks and asked.gpus then
    asked.tasks = asked.gpus_per_task and math.ceil(asked.gpus / asked.gpus_per_task)
      or asked.tasks_per_gpu and asked.gpus * asked.tasks_per_gpu
  end
  return asked
end

local function nodes(job, asked)
  local least, most = (job:get("nodes") or ""):match("^(%d+)%-?(%d*)")
  if least then
    least, most = tonumber(least), tonumber(most) or tonumber(least)
    if most == 0 then most = least end
  elseif job:any("nodefile", "nodelist") then
    local hosts = not job:any("nodefile") and use("lists").count_hosts(job:get("nodelist"))
    least, most = hosts or 1, asked.tasks or hosts or math.huge
    if hosts and asked.tasks and asked.tasks_per_node then
      most = math.max(hosts, math.ceil(asked.tasks / asked.tasks_per_node))
    end
  elseif asked.tasks and asked.tasks_per_node then
    return math.ceil(asked.tasks / asked.tasks_per_node)
  elseif asked.gpus and asked.gpus_per_node then
    return math.ceil(asked.gpus / asked.gpus_per_node)
  elseif (asked.gpus or 0) > (site.node_gpus or math.huge) then
    least, most = math.ceil(asked.gpus / site.node_gpus), asked.gpus
  else
    least, most = 1, asked.tasks or asked.cpus or site.gpus_may_spread and asked.gpus or 1
  end
  most = math.min(most, asked.tasks or most, asked.gpus or most)
  if job.least_nodes then
    least, most = math.max(least, job.least_nodes), math.max(math.min(most, job.most_nodes or most), job.least_nodes)
  end
  return new(math.min(least, most), most)
end

-- A constraint such as "fast*3" or "[a*1&b*2]" needs so many nodes, whatever the other options say.
local function with_counted_features(job, node_count)
  local largest, sum = 0, 0
  for number in (job:get("constraint") or ""):gmatch("%*(%d+)") do
    largest, sum = math.max(largest, tonumber(number)), sum + tonumber(number)
  end
  return sum > 0 and ranges.combine(math.max, node_count, new(largest, sum)) or node_count
end

-- With these and no count of tasks, the count depends on the release or on the hardware.
local function tasks_are_implied(job)
  return job:any("ntasks-per-core", "ntasks-per-socket", "sockets-per-node", "cores-per-socket", "extra-node-info")
    or (count(job, "threads-per-core") or 1) > 1
    or (job:get("hint") or "nomultithread") ~= "nomultithread"
    or (job:get("distribution") or ""):find("arbitrary")
    or (job:any("gpus-per-task") and job:any("cpus-per-gpu"))
end

-- The share of the fullest node, of a total that Slurm may spread unevenly with at least one on each node.
local function on_fullest_node(total, node_count)
  if not total then return nil end
  local least, most = bounds(total)
  local fewest_nodes, most_nodes = bounds(node_count)
  return new(math.max(1, most_nodes < math.huge and math.ceil(least / most_nodes) or 1), most - fewest_nodes + 1)
end

local function tasks(job, asked, node_count)
  if asked.tasks_per_gpu then -- releases differ in how many CPUs this brings, and in whether it beats --ntasks
    local implied = times(asked.gpus or times(asked.gpus_per_node, node_count), asked.tasks_per_gpu)
    if implied and asked.tasks and implied ~= asked.tasks then return nil, new(1, math.huge) end
    return asked.tasks or implied, new(1, math.huge)
  end
  if asked.tasks then
    local per_node = on_fullest_node(asked.tasks, node_count)
    local limit = asked.tasks_per_node
    -- Slurm drops a limit that the nodes cannot meet, and may keep room for all of one that the tasks do not reach.
    if not limit or asked.tasks > limit * select(2, bounds(node_count)) then return asked.tasks, per_node end
    return asked.tasks, new(math.min(bounds(per_node), limit), limit)
  end
  local per_node = asked.tasks_per_node or tasks_are_implied(job) and new(1, math.huge) or 1
  return times(per_node, node_count), per_node
end

local function gpus(job, asked, shape, tasks_per_node)
  local total, per_node = asked.gpus, asked.gpus_per_node
  if asked.gpus_per_task then
    total = total or times(asked.gpus_per_task, shape.tasks)
    per_node = per_node or times(asked.gpus_per_task, tasks_per_node)
  elseif asked.gpus_per_socket then
    per_node = per_node or times(asked.gpus_per_socket, new(1, math.huge))
  elseif asked.tasks_per_gpu and not per_node and not total then
    if not asked.tasks or asked.tasks % asked.tasks_per_gpu ~= 0 then return nil, nil end
    total = asked.tasks / asked.tasks_per_gpu
  end
  if total or per_node then
    return total or times(per_node, shape.nodes), per_node or on_fullest_node(total, shape.nodes)
  end
  -- A step that names no GPUs gets those of its job.
  if job.is_step and not job:any("gres") then return nil, nil end
  return 0, 0
end

-- On all nodes. Where the tasks may be spread unevenly, this is known better than the fullest node's share.
local function total_cpus(job, asked, shape)
  local on_all_nodes = times(shape.cpus_per_node, shape.nodes)
  local of_tasks = times(shape.cpus_per_task or 1, shape.tasks)
  local total = asked.cpus_per_gpu and ranges.combine(math.max, of_tasks, times(asked.cpus_per_gpu, shape.gpus))
    or of_tasks
  if not total or not on_all_nodes then return nil end
  -- With these, Slurm may keep more on a node than its tasks need.
  if not asked.tasks_per_node and not job:any("mincpus") then return total end
  return new(bounds(total), math.max(select(2, bounds(total)), select(2, bounds(on_all_nodes))))
end

-- Of two memory options, the one from a variable loses. Slurm refuses any other two.
local function memory_option(job)
  if job.is_in_controller then return job:any("mem", "mem-per-cpu", "mem-per-gpu") end
  local prefix, found = (job.command == "sbatch" or job.command == "salloc") and job.command:upper() or "SLURM", nil
  for name, suffix in pairs(MEMORY_VARIABLES) do
    if job:any(name) and not (found and os.getenv(prefix .. suffix)) then found = name end
  end
  return found
end

local function divide(a, b) return a / b end

-- The GiB on the fullest node, and those for each CPU, if the job has so many MiB by this option in this partition.
local function memory(shape, option, mib, partition)
  local asked = times(mib, 1 / 1024)
  if option == "mem" then return asked, ranges.combine(divide, asked, shape.cpus_per_node) end
  local each = shape[option == "mem-per-cpu" and "cpus_per_node" or "gpus_per_node"]
  -- On a whole node, the job gets this much for every CPU or GPU that the node has.
  if each and (shape.exclusive or partition.gives_whole_nodes) then
    local of_a_node = partition[option == "mem-per-cpu" and "most_cpus" or "most_gpus"] or math.huge
    each = new(bounds(each), math.max(bounds(each), of_a_node))
  end
  local on_node = times(asked, each)
  return on_node, option == "mem-per-cpu" and asked or ranges.combine(divide, on_node, shape.cpus_per_node)
end

return function(job)
  local asked, shape = read_options(job), {}
  local tasks_per_node
  shape.exclusive = WHOLE_NODES[job:get("exclusive") or ""] == true
  shape.nodes = with_counted_features(job, nodes(job, asked))
  shape.tasks, tasks_per_node = tasks(job, asked, shape.nodes)
  shape.gpus, shape.gpus_per_node = gpus(job, asked, shape, tasks_per_node)
  if asked.cpus_per_gpu then
    shape.cpus_per_node = shape.gpus ~= 0 and times(asked.cpus_per_gpu, shape.gpus_per_node) or nil
    shape.cpus_per_node = ranges.combine(math.max, shape.cpus_per_node, tasks_per_node)
  else
    shape.cpus_per_task = asked.cpus_per_task or 1
    shape.cpus_per_node = times(shape.cpus_per_task, tasks_per_node)
  end
  if job:any("overcommit") then shape.cpus_per_node = nil end
  -- Some releases allocate --mincpus, and others only choose a node that has so many.
  shape.cpus_per_node = ranges.combine(math.max, shape.cpus_per_node, new(1, count(job, "mincpus") or 1))
  shape.cpus = total_cpus(job, asked, shape)
  if asked.cpus then
    shape.cpus = ranges.combine(math.max, shape.cpus, asked.cpus)
    shape.cpus_per_node = ranges.combine(math.max, shape.cpus_per_node, on_fullest_node(asked.cpus, shape.nodes) or 1)
  end
  local option = memory_option(job)
  local mib = option and values.mib(job:get(option))
  shape.has_memory_option = (mib or 0) > 0 -- 0 is all that the node has
  shape.memory_may_grow = option ~= "mem" or job:any("mem-per-gpu") ~= nil
  function shape.memory(partition, other, its_mib)
    if other then return memory(shape, other, its_mib, partition) end
    if not shape.has_memory_option then return nil end
    local on_node, per_cpu = memory(shape, option, mib, partition)
    -- The controller's record of a job with --mem-per-gpu also has the default of another kind.
    local per_gpu = option ~= "mem-per-gpu" and job.is_in_controller and values.mib(job:get("mem-per-gpu"))
    if not per_gpu then return on_node, per_cpu end
    local of_gpus, of_gpus_per_cpu = memory(shape, "mem-per-gpu", per_gpu, partition)
    return ranges.combine(math.max, on_node, of_gpus), ranges.combine(math.max, per_cpu, of_gpus_per_cpu)
  end
  shape.memory_gb, shape.memory_per_cpu_gb = shape.memory({})
  local first_type = next(asked.gpu_types)
  if not first_type or not next(asked.gpu_types, first_type) then shape.gpu_type = first_type or "" end
  return shape
end
