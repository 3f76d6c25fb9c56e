-- What a job gets for an option that it leaves out: the value in [[defaults]], or else its partition's.
local use, site = ...
local values, ranges = use("values"), use("ranges")
local implied = {}
local TIME, MEMORY = { time = true }, { mem = true, ["mem-per-cpu"] = true, ["mem-per-gpu"] = true }

local function all_are(partitions, wanted)
  if not partitions then return false end
  for name in partitions:gmatch("[^,]+") do
    if not wanted[name] then return false end
  end
  return true
end

-- The options of the [[defaults]] that are for this job. Entries for a partition come first, so they win.
function implied.site_defaults(job)
  local wanted = {}
  for _, entry in ipairs(job.is_update and {} or site.defaults) do
    if job:is_surely(entry.commands) and (not entry.partitions or all_are(job:partitions(), entry.partitions)) then
      for _, option in ipairs(entry.options) do wanted[#wanted + 1] = option end
    end
  end
  return wanted
end

-- The first of these options that [[defaults]] will set, and its value.
function implied.from_site_defaults(job, names)
  if job.defaults_read then job.defaults_read[names] = true end -- for choices.lua
  if not site.defaults[1] or job:skips("defaults") then return nil end
  for _, change in ipairs(implied.site_defaults(job)) do
    local value = names[change.name] and use("changes").value_to_write(job, change)
    if value then return change.name, value end
  end
end

-- The bounds of what `read` gives for each of these partitions. nil if one of them is not known.
local function over_partitions(job, names, read)
  local least, most
  for name in (names or ""):gmatch("[^,]+") do
    local partition = job:partition(name)
    local low, high = ranges.bounds(partition and read(partition))
    if not low then
      job.lacks_default = true
      return nil
    end
    least, most = math.min(least or low, low), math.max(most or high, high)
  end
  return least and ranges.new(least, most)
end

-- Without a DefaultTime, the MaxWall of a QOS or an account may lower the partition's MaxTime.
local function minutes(partition)
  if partition.default_minutes then return partition.default_minutes end
  local most = partition.max_minutes or math.huge
  return site.cluster.has_no_limits and most or ranges.new(1, most)
end

function implied.minutes(job)
  if job.is_step then return nil end
  local _, time = implied.from_site_defaults(job, TIME)
  return values.minutes(time) or over_partitions(job, job.known.partition or job:partitions(), minutes)
end

-- A job with several partitions and no time gets the DefaultTime of the first, if that has one, wherever it starts.
function implied.minutes_of_first(job)
  local first = (job:partitions() or ""):match("([^,]+),")
  if not first or job.is_step or job.is_update or job:any("time") or implied.from_site_defaults(job, TIME) then
    return nil
  end
  return (job:partition(first) or {}).default_minutes
end

-- What the job's list of partitions gives it for these options, as a text to compare. nil if it has one of them.
function implied.from_list(job, names)
  for name in pairs(names) do
    if job:any(name) then return nil end
  end
  local name, value = implied.from_site_defaults(job, names)
  return name and name .. "=" .. value or tostring(names.time and implied.minutes_of_first(job) or "")
end

local function whole_node(partition)
  return partition.most_mib and ranges.new(partition.least_mib or 0, partition.most_mib)
end

-- The option and the MiB that a job with no memory option gets. Where memory is not scheduled, it may have no limit.
local function default_option(job, partition, shape)
  local owner = job.owner_of_memory(partition)
  if shape.gpus ~= 0 and (partition.has_gpu_defaults or site.cluster.has_gpu_defaults) then return nil end
  if owner.mib_per_cpu then return "mem-per-cpu", owner.mib_per_cpu end
  if owner.mib_per_node then return "mem", owner.mib_per_node end
  if partition.schedules_memory then return "mem", 0 end
end

local function in_partition(partition, shape, fact, option, mib)
  if mib == 0 then option, mib = "mem", whole_node(partition) end
  return mib and (select(fact == "memory_gb" and 1 or 2, shape.memory(partition, option, mib)))
end

-- The fact memory_gb or memory_per_cpu_gb, of a job with so much for each CPU or GPU. It may get those of whole nodes.
-- With no option, that is the job's own.
function implied.memory_for_each(job, shape, fact, option, mib)
  local least, most
  for name in (not job.is_step and (job.known.partition or job:partitions()) or "?"):gmatch("[^,]+") do
    local value = select(fact == "memory_gb" and 1 or 2, shape.memory(job:partition(name) or {}, option, mib))
    if not value then return nil end
    local low, high = ranges.bounds(value)
    least, most = math.min(least or low, low), math.max(most or high, high)
  end
  return least and ranges.new(least, most)
end

-- The fact memory_gb or memory_per_cpu_gb under Slurm's default. Some releases give a job with several partitions the
-- default of the first, wherever it starts.
function implied.default_memory(job, shape, fact)
  shape.defaults = shape.defaults or {}
  shape.defaults[fact] = shape.defaults[fact] or over_partitions(job, job:partitions(), function(partition)
    return in_partition(partition, shape, fact, default_option(job, partition, shape))
  end)
  return shape.defaults[fact]
end

-- Whether the memory in the controller's record of a job is the default of one of its partitions.
function implied.is_default_memory(job, record)
  for name in (record.partition or ""):gmatch("[^,]+") do
    local owner = job.owner_of_memory(job:partition(name) or {})
    local per_node = owner.mib_per_node or not owner.mib_per_cpu and 0
    if record.min_mem_per_cpu == (owner.mib_per_cpu or -1) or record.min_mem_per_node == per_node then return true end
  end
  return false
end

-- The fact memory_gb or memory_per_cpu_gb, of a job that has no memory option or that asks for 0.
function implied.memory(job, shape, fact)
  if job.is_step then return nil end
  local option, mib = "mem", 0
  if not job:any("mem", "mem-per-cpu", "mem-per-gpu") then
    option, mib = implied.from_site_defaults(job, MEMORY)
    mib = values.mib(mib)
  end
  if not option then return implied.default_memory(job, shape, fact) end
  if mib > 0 then return implied.memory_for_each(job, shape, fact, option, mib) end
  return over_partitions(job, job.known.partition or job:partitions(), function(partition)
    return in_partition(partition, shape, fact, option, mib)
  end)
end

-- Whether so many CPUs are more than so many of the job's nodes can have.
function implied.needs_more_nodes(job, cpus, nodes)
  local each = over_partitions(job, job:partitions(), function(partition) return partition.most_cpus end)
  return each ~= nil and cpus > nodes * select(2, ranges.bounds(each))
end

return implied
