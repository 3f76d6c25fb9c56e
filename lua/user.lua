-- Who is submitting. Groups were looked up when the filter was rendered, since Lua cannot ask LDAP.
local use, site = ...
local process, user = use("process"), {}
local listener = rawget(_G, "slurmkit_listener")
local status, login

local function own(field)
  status = status or process.read("/proc/self/status")
  return status:match("\n" .. field .. ":([^\n]*)") or ""
end

local function name_in_passwd(uid)
  return uid and ("\n" .. process.read("/etc/passwd")):match("\n([^:\n]+):[^:\n]*:" .. uid .. ":")
end

-- For a user from LDAP. $USER would be quicker, but anyone can set that.
local function name_from_id()
  local pipe = io.popen("command -p id -un 2>/dev/null")
  local name = pipe and pipe:read("*l")
  if pipe then pipe:close() end
  return name and not name:match("^%d*$") and name or false
end

function user.name()
  if listener then return listener.user() end
  if login == nil then login = name_in_passwd(own("Uid"):match("%d+")) or name_from_id() end
  return login or nil
end

-- nil if there is no such group.
function user.in_group(name)
  if listener then return listener.in_group(name) end
  local gid = site.group_ids[name]
  if not gid then
    gid = ("\n" .. process.read("/etc/group")):match("\n" .. name:gsub("%p", "%%%0") .. ":[^:\n]*:(%d+):")
  end
  if not gid then return nil end
  return ((own("Gid") .. " " .. own("Groups") .. " "):gsub("%s", " ")):find(" " .. gid .. " ", 1, true) ~= nil
end

function user.is_in_rollout()
  for _, name in ipairs(site.rollout.groups) do
    if user.in_group(name) then return true end
  end
  return site.rollout.users[user.name() or ""] == true
end

return user
