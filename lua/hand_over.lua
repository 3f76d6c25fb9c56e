-- The filter's part with `enforce`. It still runs the rules, since srun and salloc act on their own copy of the
-- options. Its note lets the controller run them again on the request as the user made it.
local use, site = ...
local process, hand_over = use("process"), {}
local listener = rawget(_G, "slurmkit_listener")
local DEEPEST_INCLUDE = 4

-- Whether a file of Slurm's settings enables job_submit.lua. One that cannot be read may do so.
local function may_enable(path, folder, depth)
  local text = process.read(path)
  if text == "" then return depth == 0 or not io.open(path) end
  local lower = "\n" .. text:lower()
  if lower:find("\n[^\n#]*jobsubmitplugins[ \t]*=[^\n#]*lua") then return true end
  for first, last in lower:gmatch("\n[ \t]*include[ \t]+()%S+()") do
    local name = text:sub(first - 1, last - 2)
    if depth == DEEPEST_INCLUDE or may_enable(name:find("^/") and name or folder .. name, folder, depth + 1) then
      return true
    end
  end
  return false
end

-- Until slurm.conf enables job_submit.lua, and for a job on another cluster, the filter decides alone.
local function has_controller(job)
  if job.is_step or job:any("clusters") or not job:may_be({ sbatch = true, salloc = true, srun = true }) then
    return false
  end
  if listener then return listener.has_controller end
  local path = process.variable("SLURM_CONF") or site.folder .. "slurm.conf"
  return may_enable(path, path:match("^.*/") or "", 0)
end

function hand_over.begin(job)
  job.has_controller = has_controller(job)
  if not job.has_controller then return end
  -- Slurm carries the comment over to a heterogeneous job's next component.
  local comment, earlier = use("note").take(job:get("comment"))
  if earlier then
    job:store("comment", comment or "")
    job.is_set.comment = comment and true
  end
  -- The site's own script must see the request first. And a filter's changes would carry over between components.
  job.defers = site.enforce.runs_sites_script or job.is_later_component or use("later_components").exist(job)
  job.typed_options = {}
  for name in pairs(job.is_set) do
    if name ~= "argv" and job:given(name) then
      job.typed_options[name] = not site.enforce.asked[name] or job:option(name)
    end
  end
end

function hand_over.finish(job, told)
  local before = {}
  for name, write in pairs(job.written) do
    if write.job == job and not write.rule.needs_client then before[name] = write.before or true end
  end
  local about = { command = job.command, skip = job.skip }
  local parts = { given = job.typed_options, before = before, told = told, job = about }
  job:store("comment", use("note").add(job:get("comment"), parts))
end

return hand_over
