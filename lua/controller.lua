-- The two hooks of job_submit.lua. They run inside slurmctld, whose Lua lives on from one job to the next, so whatever
-- is known of a job is kept in that job's own tables.
local site, engine = ...
local HOOKS = { "slurm_job_submit", "slurm_job_modify" }
local SUCCESS, ACCESS_DENIED = 0, 2002 -- by number, since not every release has the name
local use = engine.use

function engine.report(text) slurm.log_error("%s", engine.line(text)) end

local call_chained = engine.chain(HOOKS, "job_submit.site.lua", "the site's own job_submit.lua")

-- Returns whether the job is refused, and the lines for the user and for the log.
local function run(job)
  local lines, log, told = {}, {}, job.note and job.note.told or {}
  local overlong = use("fields").overlong(job.fields)
  if overlong then return true, { engine.line("refused: the job's " .. overlong .. " is too long.") }, log end
  function job.log(text) log[#log + 1] = text end
  local is_refused = engine.run(job, function(text, rule, level)
    if level == "refuse" or not told[rule.name] then lines[#lines + 1] = engine.line(text) end
  end)
  if not (is_refused or job.has_script or job.is_update) and next(job.written) then
    is_refused = use("stale_counts")(job, job.sent_options, engine.finding)
  end
  return is_refused, lines, log
end

local function finish(job, is_refused, lines, log)
  for _, text in ipairs(log) do slurm.log_info("%s", engine.line(text)) end
  if lines[1] and not (job.is_update and site.quirks.update_shows_no_message) then
    slurm.log_user("%s", table.concat(lines, "\n"))
  end
  if is_refused then return ACCESS_DENIED end
  if next(job.written) then use("write_back")(job) end
  return SUCCESS
end

local function as_sent(request, partitions, note, is_root)
  local job = use("request").new(request, partitions, note)
  job.is_never_refused, job.sent_options = is_root, job.options
  return job
end

-- Undoes what the filter set, so that the rules do not run on their own results. Returns what they must set again.
local function as_the_user_made_it(job, before)
  local undone = {}
  for name, value in pairs(before) do
    if job.is_set[name] and use("option_forms")[name].is_field then
      undone[name] = true
      job:store(name, value ~= true and value or nil)
    end
  end
  return undone
end

local function has_set_all(job, names)
  for name in pairs(names) do
    if not job.written[name] then return false end
  end
  return true
end

local function submit(request, partitions, uid, note)
  local job = as_sent(request, partitions, note, uid == 0)
  local ok, undone = pcall(as_the_user_made_it, job, note and note.before or {})
  if ok then
    local is_refused, lines, log = run(job)
    if is_refused or has_set_all(job, undone) then return finish(job, is_refused, lines, log) end
  end
  -- The note is stale or made up, so the request counts as it was sent.
  job = as_sent(request, partitions, note, uid == 0)
  return finish(job, run(job))
end

local function update(request, record, partitions, uid)
  -- Slurm lets only an administrator, an operator or a coordinator change another user's job.
  if uid == 0 or uid ~= record.user_id then return SUCCESS end
  local changed = use("update").changed_fields(request, record)
  if not next(changed) then return SUCCESS end
  local job = use("update").new(request, record, partitions, changed)
  return finish(job, run(job))
end

local function take_note(request)
  local comment, note = use("note").take(request.comment)
  if note then request.comment = comment or "" end
  return note
end

-- An error must accept the job, which Slurm itself does only before 26.05.
local function guarded(hook, ...)
  local ok, result = pcall(hook, ...)
  if ok then return result end
  pcall(engine.failed, "policy", "the policy failed", result)
end

rawset(_G, HOOKS[1], function(request, partitions, uid)
  -- `check` asks in this way which file the controller has loaded.
  if request.comment == site.probe then
    slurm.log_user("%s", site.probe .. " " .. site.digest)
    return ACCESS_DENIED
  end
  local note = guarded(take_note, request)
  local status = call_chained(HOOKS[1], request, partitions, uid)
  if status ~= SUCCESS then return status end
  return guarded(submit, request, partitions, uid, note) or SUCCESS
end)

rawset(_G, HOOKS[2], function(...)
  local status = call_chained(HOOKS[2], ...)
  if status ~= SUCCESS then return status end
  return guarded(update, ...) or SUCCESS
end)

return SUCCESS
