-- The Lua that `preview`, `replay`, `lint` and `install` run a filter in. Never installed.
-- A site's own code runs here too, so nothing may write a file or start a process.
-- luacheck: globals io os print slurm python package require dofile
local getenv, read_file, write, on_unavailable = ...
local real_open, real_require, real_dofile = io.open, require, dofile

-- After this, an error in the site's code may be the stand-in's fault.
local function differs_from_slurm() on_unavailable() end

local function unavailable()
  differs_from_slurm()
  error("not available without a cluster", 2)
end

local function log(format, ...) write(string.format(format, ...) .. "\n") end
local stream = { write = function(_, ...) write(table.concat({ ... })) end, flush = function() end }

local function open(path, mode)
  local text = read_file(path)
  if text then return { read = function() return text end, close = function() end } end
  local file = not path:match("^/proc/") and not (mode or "r"):match("[wa+]") and real_open(path, mode)
  if file then return file end
  differs_from_slurm()
  return nil, path .. ": not available"
end

local function noting(action)
  return function(...)
    differs_from_slurm()
    return action(...)
  end
end

python, package.loaded.python, package.cpath = nil, nil, ""
require, dofile = noting(real_require), noting(real_dofile)
io = { open = open, lines = io.lines, stderr = stream, stdout = stream, write = function(...) stream:write(...) end }
os = { getenv = getenv, time = os.time, date = os.date, clock = os.clock }
io.popen, os.execute, os.remove, os.rename, os.exit = unavailable, unavailable, unavailable, unavailable, unavailable
package.loaded.io, package.loaded.os = io, os
print = function(text) write(tostring(text) .. "\n") end
slurm = { SUCCESS = 0, ERROR = -1, FAILURE = -1, NO_VAL = 4294967294, log_error = log, log_info = log, error = print }
for _, name in ipairs({ "log", "log_verbose", "log_debug", "log_debug2", "log_debug3", "log_debug4" }) do
  slurm[name] = function() end
end
for _, library in ipairs({ io, os }) do setmetatable(library, { __index = differs_from_slurm }) end
setmetatable(slurm, { __index = function(_, name) return name:find("^ESLURM_") and 2000 or differs_from_slurm() end })

-- A site's own pcall can catch the error, so the third time every instruction throws, until the stand-in runs again.
local own_source, stops = debug.getinfo(1, "S").source, 0

local function stop()
  stops = stops + 1
  if stops == 3 then debug.sethook(stop, "", 1) end
  if stops <= 3 or debug.getinfo(2, "S").source ~= own_source then error("it ran for too long") end
end

local function limit_time()
  debug.sethook(stop, "", 50000000)
  stops = 0
end

limit_time()
return limit_time
