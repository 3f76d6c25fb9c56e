-- The site's own option defaults.
local use = ...

local function run(job)
  local wanted = not job:is_plumbing() and use("implied").site_defaults(job)
  if not wanted or #wanted == 0 then return end
  job.unknown = {}
  use("changes").apply(job, wanted)
  for name in pairs(job.unknown) do job.undecided(name) end
end

return { name = "defaults", level = "change", commands = { "sbatch", "salloc", "srun", "step" }, run = run }
