-- What a rule from the settings does once its condition holds.
local use = ...
local actions = {}

-- An option's value, from its pieces. nil unless each is known exactly.
function actions.value(pieces)
  local texts = {}
  for i = 1, pieces.n do
    local piece = pieces[i]
    if piece == nil or type(piece) == "table" then return nil end
    texts[i] = type(piece) == "number" and use("values").format_number(piece, 6) or tostring(piece)
  end
  return table.concat(texts)
end

local function in_words(piece)
  if type(piece) == "number" then return use("values").format_number(piece, 2) end
  if type(piece) ~= "table" then return piece == nil and "?" or tostring(piece) end
  return in_words(piece[1]) .. (piece[2] == math.huge and " or more" or " to " .. in_words(piece[2]))
end

-- A message's wording must not decide whether its rule fires, so it shows what is known.
function actions.message(pieces)
  local texts = {}
  for i = 1, pieces.n do texts[i] = in_words(pieces[i]) end
  return table.concat(texts)
end

-- Sets those of the changes whose value is known.
function actions.change(job, changes, values)
  local known = {}
  for i, change in ipairs(changes) do
    change.value = values[i]
    if job.agreed and not change.overrides then change.value = nil end -- it was worked out from the whole list
    for _, agreed in ipairs(job.agreed or {}) do -- by each of the job's partitions and QOS
      if agreed.name == change.name then change.value = agreed.value end
    end
    if change.value ~= nil then
      known[#known + 1] = change
    elseif change.overrides then
      job.obstacle, job.would_change = "--" .. change.name .. ", but cannot tell to what", true
    end
  end
  if #known == #changes then job.unknown = {} end
  if #known > 0 then use("changes").apply(job, known) end
end

return actions
