-- Slurm's side of the cli_filter interface, inside sandbox.lua. Never installed.
-- luacheck: globals slurm slurmkit_listener
local source, path, listener, limit_time = ...
local HOOKS = { "slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit" }

local compile = loadstring or load
slurmkit_listener = listener

-- A filter that slurmkit 0.1.0 installed calls no listener. It compiles each rule as "=name", so listen to those.
local function compile_and_listen(text, chunk_name, ...)
  local chunk, problem = compile(text, chunk_name, ...)
  local name = chunk and (chunk_name or ""):match("^=([%w_]+)$")
  local level = name and source:match('name = "' .. name .. '", level = "(%a+)"')
  if not level then return chunk, problem end
  return function()
    return function(...)
      local message, fix = chunk()(...)
      if fix then listener.on_finding(name, message, fix, level) end
      return message, fix
    end
  end
end
if not source:find("slurmkit_listener", 1, true) then
  rawset(_G, loadstring and "loadstring" or "load", compile_and_listen)
end

local status = assert(compile(source, "@" .. path))()
assert((tonumber(status) or 0) == 0, "it returned an error")
for _, hook in ipairs(HOOKS) do assert(type(rawget(_G, hook)) == "function", "it does not define " .. hook) end

return function(hook, argv, offset)
  local options = setmetatable({}, {
    __index = function(_, name) return name == "argv" and argv or listener.get_option(offset, name) end,
    __newindex = function(_, name, value)
      assert(type(value) == "string" or type(value) == "number", "an option takes a string or a number")
      listener.set_option(offset, name, tostring(value))
    end,
  })
  slurm.json_cli_options = function() return listener.options_as_json(offset) end
  limit_time()
  return tonumber(_G[hook](options, offset)) or 0
end
