-- Users may give only the options that the site supports. Staff may give any.
local ALLOWED = [[account array begin chdir comment constraint cpus-per-task dependency distribution error exclusive
  export gpus gpus-per-node gpus-per-task gres hint hold job-name mail-type mail-user mem mem-per-cpu nodes ntasks
  ntasks-per-node open-mode output parsable partition pty qos quiet requeue no-requeue reservation signal test-only
  threads-per-core time verbose wait wrap]]

local is_allowed = {}
for name in ALLOWED:gmatch("%S+") do is_allowed[name] = true end

local function run(job)
  if job:in_group("hpc-staff") then return end
  for _, name in ipairs(job:option_names()) do
    if not is_allowed[name] then return "--" .. name .. " is not supported here", "leave it out" end
  end
end

return { name = "allowed_options", level = "refuse", run = run }
