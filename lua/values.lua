-- The values of options, in the forms in which Slurm shows them to a filter. Each function takes nil too.
local values = {}

-- --mem=0 reads as "0?".
function values.mib(text)
  local number, unit = (text or ""):match("^(%d+)(%a?)")
  if not number then return nil end
  local place = unit ~= "" and ("KMGTP"):find(unit:upper(), 1, true) or 2
  return tonumber(number) * 1024 ^ (place - 2)
end

-- Whatever was typed, a filter sees [DAYS-]HH:MM:SS. What may be typed is slurmkit/notation/times.py's to read.
function values.minutes(text)
  if text == "UNLIMITED" then return math.huge end
  local hours, minutes = (text or ""):match("(%d+):(%d+):%d+$")
  return hours and (tonumber(text:match("^(%d+)%-") or 0) * 24 + tonumber(hours)) * 60 + tonumber(minutes)
end

-- From release to release, each item has the prefix "gres:", "gres/" or none.
function values.without_gres_prefix(text) return (("," .. text):gsub(",gres[:/]", ","):sub(2)) end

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

-- The same for a list of GRES or TRES: "gpu", "gres/gpu:a100:2,gres/nic" or "cpu=4,gres/gpu=1".
function values.gres_gpus(text)
  local typed = {}
  for item in values.without_gres_prefix(text or ""):gmatch("[^,]+") do
    typed[#typed + 1] = item == "gpu" and "1" or item:match("^gpu[:=](.+)")
  end
  return values.typed_gpus(table.concat(typed, ","))
end

-- A whole number has no ".0" in any Lua. Any other is rounded to this many places.
function values.format_number(number, places)
  if number == math.huge then return "unlimited" end
  local text = ("%." .. places .. "f"):format(number):gsub("%.?0+$", "")
  return text == "-0" and "0" or text
end

return values
