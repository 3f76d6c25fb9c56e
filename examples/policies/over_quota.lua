-- Warn users whose scratch space is full. A cron job writes their names to this file, one to a line, so that no
-- submission has to wait for the file system's quota server.
local LIST = "/var/lib/slurm-policy/over-quota"

local function run(job)
  local file = io.open(LIST)
  if not file then return end
  local names = file:read("*a")
  file:close()
  for name in names:gmatch("%S+") do
    if name == job.user then return "your scratch space is full, so this job may fail", "delete some files" end
  end
end

return { name = "over_quota", level = "warn", commands = { "sbatch" }, run = run }
