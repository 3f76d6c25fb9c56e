-- The values of options, in the forms in which Slurm shows them to a filter. Each function takes nil too.
local values = {}

-- --mem=0 reads as "0?".
function values.mib(text)
  local number, unit = (text or ""):match("^(%d+)(%a?)")
  if not number then return nil end
  local place = unit ~= "" and ("KMGTP"):find(unit:upper(), 1, true) or 2
  return tonumber(number) * 1024 ^ (place - 2)
end

-- The minutes in a time limit, which must be valid. As parse_duration in slurmkit/notation/times.py.
function values.minutes(text)
  if not text then return nil end
  local days, clock = text:match("^(%d+)%-(.*)")
  local a, b, c = (clock or text):match("^(%d+):?(%d*):?(%d*)")
  a, b, c = tonumber(a or 0), tonumber(b or ""), tonumber(c or "")
  local minutes = (days or c) and ((days or 0) * 24 + a) * 60 + (b or 0) + (c or 0) / 60 or a + (b or 0) / 60
  return minutes > 0 and math.ceil(minutes) or math.huge
end

-- From release to release, each item has the prefix "gres:", "gres/" or none.
function values.without_gres_prefix(text) return (("," .. text):gsub(",gres[:/]", ","):sub(2)) end

-- Slurm takes the last count of each kind in a list of GRES, as when --gres and --gpus-per-node both name GPUs.
function values.last_of_each_kind(list)
  local items, place = {}, {}
  for item in values.without_gres_prefix(list):gmatch("[^,]+") do
    local kind = item:match("^(.-)[:=]%d+$") or item
    place[kind] = place[kind] or #items + 1
    items[place[kind]] = item
  end
  return table.concat(items, ",")
end

-- The GPUs in "2", "a100" or "a100:2,v100:1", and a list of their types, with "" for those that have none.
-- As count_typed_gpus and count_gres_gpus in slurmkit/notation/gres.py. A test holds them equal.
function values.typed_gpus(text)
  local total, types = 0, {}
  for item in (text or ""):gmatch("[^,]+") do
    local kind, count = (":" .. item):match("^:?(.-)[:=](%d+)$")
    count = tonumber(count or 1)
    total = total + count
    if count > 0 then types[#types + 1] = kind or item end
  end
  return total, types
end

-- The GPUs in a list of GRES or TRES, such as "gres/gpu:a100:2,gres/nic" or "cpu=4,gres/gpu=1", as --gpus has them.
function values.gpus_of_gres(text)
  local typed = {}
  for item in values.without_gres_prefix(text or ""):gmatch("[^,]+") do
    typed[#typed + 1] = item == "gpu" and "1" or item:match("^gpu[:=](.+)")
  end
  return (table.concat(typed, ","):gsub("=", ":"))
end

function values.gres_gpus(text) return values.typed_gpus(values.gpus_of_gres(text)) end

-- A whole number has no ".0" in any Lua. Any other is rounded to this many places.
function values.format_number(number, places)
  if number == math.huge then return "unlimited" end
  local text = ("%." .. places .. "f"):format(number):gsub("%.?0+$", "")
  return text == "-0" and "0" or text
end

return values
