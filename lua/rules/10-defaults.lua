-- The site's own option defaults. Entries for a partition come first in site.defaults, so they win.
local use = ...

local function all_are(partitions, wanted)
  if not partitions then return false end
  for name in partitions:gmatch("[^,]+") do
    if not wanted[name] then return false end
  end
  return true
end

local function run(job, _, site)
  if job:is_plumbing() then return end
  local wanted = {}
  for _, entry in ipairs(site.defaults) do
    if entry.commands[job.command] and (not entry.partitions or all_are(job:partitions(), entry.partitions)) then
      for _, option in ipairs(entry.options) do wanted[#wanted + 1] = option end
    end
  end
  if #wanted == 0 then return end
  job.unknown = {}
  use("changes").apply(job, wanted)
  for name in pairs(job.unknown) do job.undecided(name) end
end

return { name = "defaults", level = "change", commands = { "sbatch", "salloc", "srun", "step" }, run = run }
