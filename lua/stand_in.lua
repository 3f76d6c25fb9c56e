-- Slurm's side of the interface, for `policy preview`, `lint` and the check before an install. Never installed.
-- A site's own filter runs here too, so nothing may write a file or start a process.
-- luacheck: globals io os print slurm python package slurmkit_listener
local source, variables, files, write, on_finding, on_failure = ...
local HOOKS = { "slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit" }
local real_open = io.open

local function unavailable() error("not available without a cluster", 2) end
local function log(format, ...) write(string.format(format, ...) .. "\n") end
local stream = { write = function(_, ...) write(table.concat({ ... })) end, flush = function() end }

local function open(path, mode)
  if files[path] then return { read = function() return files[path] end, close = function() end } end
  if path:match("^/proc/") or (mode or "r"):match("[wa+]") then return nil, path .. ": not available" end
  return real_open(path, mode)
end

python, package.loaded.python, package.cpath = nil, nil, ""
io = { open = open, stderr = stream, stdout = stream, popen = unavailable, write = function(...) stream:write(...) end }
os = { getenv = function(name) return variables[name] end, time = os.time, date = os.date, clock = os.clock }
os.execute, os.remove, os.rename, os.exit = unavailable, unavailable, unavailable, unavailable
package.loaded.io, package.loaded.os = io, os
print = function(text) write(tostring(text) .. "\n") end
slurm = { SUCCESS = 0, ERROR = -1, FAILURE = -1, NO_VAL = 4294967294, log_error = log, log_info = log, error = print }
for _, name in ipairs({ "log", "log_verbose", "log_debug", "log_debug2", "log_debug3", "log_debug4" }) do
  slurm[name] = function() end
end
debug.sethook(function() error("it ran for too long") end, "", 50000000)

local compile = loadstring or load
slurmkit_listener = { on_finding = on_finding, on_failure = on_failure }

-- A filter that slurmkit 0.1.0 installed calls no listener. It compiles each rule as "=name", so listen to those.
local function compile_and_listen(text, chunk_name, ...)
  local chunk, problem = compile(text, chunk_name, ...)
  local name = chunk and (chunk_name or ""):match("^=([%w_]+)$")
  if not name or not source:find('name = "' .. name .. '", level', 1, true) then return chunk, problem end
  return function()
    return function(...)
      local message, fix = chunk()(...)
      if fix then on_finding(name, message, fix) end
      return message, fix
    end
  end
end
if not source:find("slurmkit_listener", 1, true) then
  rawset(_G, loadstring and "loadstring" or "load", compile_and_listen)
end

local status = assert(compile(source, "@cli_filter.lua"))()
assert((tonumber(status) or 0) == 0, "it returned an error")
for _, hook in ipairs(HOOKS) do assert(type(rawget(_G, hook)) == "function", "it does not define " .. hook) end

return function(hook, get, set, as_json, argv, offset)
  local options = setmetatable({}, {
    __index = function(_, name) return name == "argv" and argv or get(name) end,
    __newindex = function(_, name, value)
      assert(type(value) == "string" or type(value) == "number", "an option takes a string or a number")
      set(name, tostring(value))
    end,
  })
  slurm.json_cli_options = function() return as_json() end
  return tonumber(_G[hook](options, offset)) or 0
end
