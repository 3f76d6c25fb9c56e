-- The one place that reads Slurm's options table. An unset option reads as nil, "unset", "0", "-2" or a default,
-- depending on the option and the release, so this goes by Slurm's own list of the options that were set.
local process, site = ...
local Request = {}
Request.__index = Request

local function base_name(path) return path:match("[^/]*$") end

function Request.new(options, trace)
  local self = setmetatable({ options = options, given = {}, trace = trace }, Request)
  for name in slurm.json_cli_options(options):gmatch('"([%w_-]+)"%s*:') do self.given[name] = true end
  self.command, self.argv = options.type, options.argv or {}
  self.is_step = self.command == "srun" and self.given.jobid == true
  return self
end

-- The value, or nil if nothing set it. A step's options include those that srun takes from the job's variables.
function Request:get(name)
  if self.given[name] then return self.options[name] or "" end
end

function Request:number(name)
  return tonumber((self:get(name) or ""):match("^%d+") or "")
end

-- The first of these options that is set.
function Request:any(...)
  for _, name in ipairs({ ... }) do
    if self.given[name] then return name end
  end
end

function Request:set(name, value, why)
  self.options[name] = value == true and "set" or value
  self.given[name] = true
  self.trace("set --" .. name .. (value == true and "" or "=" .. value) .. ": " .. why)
end

-- Whether the command line itself, before the program's name, has a word that matches one of these patterns.
function Request:typed(...)
  self.words = self.words or process.command_line()
  for i = 2, #self.words - #self.argv do
    for _, pattern in ipairs({ ... }) do
      if self.words[i]:match(pattern) then return true end
    end
  end
  return false
end

-- srun carries options over from one component to the next.
function Request:is_heterogeneous()
  return self:typed("^:$") or self:any("het-group", "pack-group") ~= nil
end

-- salloc's shell and mpirun's daemons are not the user's steps.
function Request:is_plumbing()
  return self:any("interactive", "external-launcher") ~= nil
    or site.mpi_daemons[base_name(self.argv[1] or "")] == true
end

local function python_module(argv)
  local i = 2
  while argv[i] and argv[i]:match("^%-%a") and not argv[i]:match("^%-[BEIOPSsu]*c") do
    local module = argv[i]:match("^%-[BEIOPSsu]*m(.*)")
    if module then return module ~= "" and module or argv[i + 1] end
    i = i + (argv[i]:match("^%-[WX]$") and 2 or 1)
  end
end

-- The program's name, if the site lists it as a helper. Its arguments never count.
function Request:helper()
  local program = base_name(self.argv[1] or "")
  local module = program:match("^python[%d.]*$") and python_module(self.argv)
  for _, helper in ipairs(site.helpers) do
    local pattern = "^" .. helper:gsub("%p", "%%%0"):gsub("%%%*", ".*")
    if program:match(pattern .. "$") then return program end
    if module and (module .. "."):match(pattern .. "%.") then return module end
  end
end

-- Why this step exists to run beside others, if it does.
function Request:runs_beside()
  local option, helper = self:any("pty", "resv-ports"), self:helper()
  return (option and "it has --" .. option) or (helper and helper .. " is a helper")
end

return Request
