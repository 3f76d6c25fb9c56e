-- The arithmetic of a rule's expressions, on the values of ranges.lua. Each has Python's meaning, in any Lua.
local use = ...
local ranges = use("ranges")
local bounds, combine = ranges.bounds, ranges.combine
local x = {}

local function add(a, b) return a + 0.0 + b end
local function subtract(a, b) return (a + 0.0) - b end
local function divide(a, b) return a / b end
local function ceil(a) return math.ceil(a) + 0.0 end

-- As Python does it for floats. Lua's own % differs from one version to the next.
local function modulo(a, b)
  local rest = math.fmod(a + 0.0, b)
  return (rest ~= 0 and (rest < 0) ~= (b < 0)) and rest + b or rest
end

local function floor_divide(a, b)
  if math.abs(a) == math.huge then return a / b end
  local quotient = (a - math.fmod(a + 0.0, b)) / b
  if modulo(a, b) ~= math.fmod(a + 0.0, b) then quotient = quotient - 1 end
  local whole = math.floor(quotient) + 0.0
  return quotient - whole > 0.5 and whole + 1 or whole
end

local function divisor(value)
  local least, most = bounds(value)
  if value and (least > 0 or most < 0) then return value end
end

function x.add(a, b) return combine(add, a, b) end
function x.subtract(a, b) return combine(subtract, a, b) end
function x.divide(a, b) return combine(divide, a, divisor(b)) end
function x.floor_divide(a, b) return combine(floor_divide, a, divisor(b)) end
function x.min(a, b) return combine(math.min, a, b) end
function x.max(a, b) return combine(math.max, a, b) end
function x.ceil(a) return combine(ceil, a, 0) end

function x.modulo(a, b)
  if type(a) == "table" or type(b) == "table" then return nil end
  return combine(modulo, a, divisor(b))
end

return x
