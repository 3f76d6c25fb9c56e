-- The site's own option defaults. Entries for a partition come first in site.defaults, so they win.
local function all_are(partitions, wanted)
  if not partitions then return false end
  for name in partitions:gmatch("[^,]+") do
    if not wanted[name] then return false end
  end
  return true
end

return function(request, process, site)
  if request:is_plumbing() then return end
  local command, partition = request.command, request:get("partition")
  if request.is_step then command, partition = "step", process.variable("SLURM_JOB_PARTITION") end
  partition = partition or site.default_partition[command]
  for _, entry in ipairs(site.defaults) do
    if entry.commands[command] and (not entry.partitions or all_are(partition, entry.partitions)) then
      for _, option in ipairs(entry.options) do
        -- Slurm refuses some pairs, such as --mem with --mem-per-cpu, so the user's half of one wins too.
        if not request:any(option.name, (unpack or table.unpack)(option.yields_to)) then
          request:set(option.name, option.value, "the site's default")
        end
      end
    end
  end
end
