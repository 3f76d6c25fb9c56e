-- A number of which only bounds may be known: `-n4 --gres=gpu:1` is 1 to 4 GPUs, which is enough for `gpus > 0`.
-- A value is a number, a pair { least, most }, or nil when nothing is known.
local ranges = {}

function ranges.new(least, most)
  if least == most then return least end
  if least <= most then return { least, most } end -- else one of them is NaN
end

function ranges.bounds(value)
  if type(value) == "table" then return value[1], value[2] end
  return value, value
end

-- For an operation that only rises or only falls with each operand, so that its extremes are at the corners.
function ranges.combine(operation, a, b)
  if not a or not b then return nil end
  if type(a) == "number" and type(b) == "number" then
    local exact = operation(a, b)
    return exact == exact and exact or nil -- NaN is unknown
  end
  local a1, a2 = ranges.bounds(a)
  local b1, b2 = ranges.bounds(b)
  local w, x, y, z = operation(a1, b1), operation(a1, b2), operation(a2, b1), operation(a2, b2)
  if w ~= w or x ~= x or y ~= y or z ~= z then return nil end
  return ranges.new(math.min(w, x, y, z), math.max(w, x, y, z))
end

-- In floating point, since Lua 5.3's integers would wrap round where 5.1 has none.
local function multiply(a, b) return (a + 0.0) * b end

function ranges.times(a, b) return ranges.combine(multiply, a, b) end

return ranges
