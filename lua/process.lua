-- What the submitting process can tell about itself. Reads only variables and /proc.
local process = {}

function process.read(path)
  local file = io.open(path, "rb")
  if not file then return "" end
  local text = file:read("*a")
  file:close()
  return text or ""
end

local read = process.read

function process.variable(name)
  local value = os.getenv(name)
  if value ~= "" then return value end
end

function process.number(name)
  return tonumber((os.getenv(name) or ""):match("^%d+$") or "")
end

function process.command_line()
  local words, text, at = {}, read("/proc/self/cmdline"), 1
  while at <= #text do
    local stop = text:find("\0", at, true) or #text + 1
    words[#words + 1] = text:sub(at, stop - 1)
    at = stop + 1
  end
  return words
end

-- A script's `command &` starts with SIGINT and SIGQUIT ignored.
function process.in_background()
  local digit = read("/proc/self/status"):match("SigIgn:%s*%x-(%x)\n")
  return tonumber(digit or "0", 16) % 8 >= 6
end

-- Whether a numbered step of this job holds the process. SLURM_STEP_ID comes last, because before 26.05 a batch
-- script inherits it from a step that submitted it.
function process.inside_step_of(job_id)
  local task = (os.getenv("SLURM_TASK_PID") or ""):match("^%d+$")
  local parent = task and read("/proc/" .. task .. "/stat"):match("^.*%) %S (%d+)")
  local job, step = read("/proc/" .. (parent or "none") .. "/cmdline"):match("^slurmstepd: %[(%d+)%.(%w+)")
  if not step then
    job, step = os.getenv("SLURM_JOB_ID"), read("/proc/self/cgroup"):match("slurm[^\n]*/step_(%w+)")
  end
  step = step or os.getenv("SLURM_STEP_ID") or ""
  local numbered = step:match("^%d+$") and tonumber(step) < 4294967280 -- above that are batch, extern, interactive
  return numbered and job == job_id
end

-- The job's CPUs on each node, as {cpus, nodes} pairs.
function process.job_cpus()
  local runs = {}
  for item in (os.getenv("SLURM_JOB_CPUS_PER_NODE") or ""):gmatch("[^,]+") do
    local cpus = tonumber(item:match("^%d+") or "")
    if not cpus then return {} end
    runs[#runs + 1] = { cpus = cpus, nodes = tonumber(item:match("%(x(%d+)%)") or 1) }
  end
  return runs
end

-- The job's GPUs on this node. nil in a salloc shell on a login node, whose variables do not tell.
function process.job_gpus()
  local ids = process.variable("SLURM_JOB_GPUS") or process.variable("SLURM_STEP_GPUS")
  if ids then return select(2, ids:gsub("[^,]+", "")) end
  return process.number("SLURM_GPUS_ON_NODE") or (process.variable("SLURMD_NODENAME") and 0)
end

return process
