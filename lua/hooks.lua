-- The three hooks of cli_filter.lua.
local site, engine = ...
local HOOKS = { "slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit" }
local SUCCESS, ERROR = 0, -1
local stderr, getenv, use = io.stderr, os.getenv, engine.use
local said, written, told = {}, {}, {}

-- One line, once: the hooks run again for each component of a heterogeneous job.
local function say(text, rule, level)
  local line = engine.line(text) .. "\n"
  if not said[line] then stderr:write(line) end
  said[line] = true
  if rule and level ~= "in part" then told[rule.name] = true end
end
engine.report = say

local call_chained = engine.chain(HOOKS, "cli_filter.site.lua", "the site's own filter")

local function run_rules(options, offset)
  offset = offset or 0
  if offset == 0 then said, written = {}, {} end
  told = {}
  local job = use("job").new(options, written)
  job.skip, job.offset, job.is_later_component = getenv("SLURMKIT_POLICY_SKIP"), offset, offset > 0
  local later = next(written) and next(use("option_forms")) and use("later_components")
  if later then later.hide_earlier_changes(job) end
  if site.enforce and job:any("test-only") and job:get("comment") == site.probe then return SUCCESS end
  if site.enforce then use("hand_over").begin(job) end
  if engine.run(job, say, (getenv("SLURMKIT_POLICY_DEBUG") or ""):match("[^0]")) then return ERROR end
  if later then later.undo_earlier_changes(job) end
  if job.has_controller then use("hand_over").finish(job, told) end
  return SUCCESS
end

rawset(_G, HOOKS[1], function(...) return call_chained(HOOKS[1], ...) end)
rawset(_G, HOOKS[3], function(...) return call_chained(HOOKS[3], ...) end)

-- The rules run here, after the site's filter, because srun skips setup_defaults for a step.
rawset(_G, HOOKS[2], function(...)
  local status = call_chained(HOOKS[2], ...)
  if status ~= SUCCESS then return status end
  local ok, result = pcall(run_rules, ...)
  if ok then return result end
  pcall(engine.failed, "policy", "the policy failed", result)
  return SUCCESS
end)

return SUCCESS
