-- Joining a value to the one that the user gave, for `append`.
local use = ...
local appending = {}

local function features(old, new)
  if old == new then return old end
  -- Slurm 24.11 refuses "a*2&b", and starts "[a*2]&b" on nodes that lack b.
  if (old .. new):find("*", 1, true) then return nil, "Slurm cannot join a feature to one that has a count of nodes" end
  if ("&" .. old .. "&"):find("&" .. new .. "&", 1, true) and not old:find("|") then return old end
  if old:find("&" .. new, -#new - 1, true) and old:find("^%b()&") then return old end
  -- & does not bind more tightly than | in Slurm, and parentheses cannot hold brackets or other parentheses.
  local function grouped(text) return text:find("|") and not text:find("[%[(]") and "(" .. text .. ")" or text end
  return grouped(old) .. "&" .. grouped(new)
end

-- Slurm takes one count for each licence or GRES, so the user's stays.
local function items(old, new, name)
  local function kind(item) return name == "exclude" and item or item:match("^[^:=]*") end
  if name == "exclude" and ("," .. old .. ","):find("," .. new .. ",", 1, true) then return old end
  if name == "exclude" then return old .. "," .. new end
  local has = {}
  for item in old:gmatch("[^,]+") do has[kind(item)] = true end
  for item in new:gmatch("[^,]+") do
    if not has[kind(item)] then old = old .. "," .. item end
  end
  return old
end

-- Returns the whole value, or nil with the reason if there is one to tell.
function appending.joined(job, name, new)
  local old = use("facts").shown(job, name)
  if name == "gres" and use("values").gres_gpus(new) > 0 and job:fact("gpus") ~= 0 and job:given("gres") == false then
    return nil, "the job asks for GPUs in another way"
  end
  if old == "" or old == "set" or (name == "gres" and old == "none") then return new end
  if name == "constraint" or name == "prefer" then return features(old, new) end
  if old:find("|") then return nil, "the job's --" .. name .. " has alternatives" end
  return items(old, new, name)
end

return appending
