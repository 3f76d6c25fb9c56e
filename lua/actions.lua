-- What a rule from the settings does once its condition holds.
local use = ...
local actions = {}

-- A value or a message, from its pieces. Numbers get this many decimal places.
function actions.join(pieces, places)
  local texts = {}
  for i = 1, pieces.n do
    local piece = pieces[i]
    if piece == nil or type(piece) == "table" then return nil end
    texts[i] = type(piece) == "number" and use("values").format_number(piece, places) or tostring(piece)
  end
  return table.concat(texts)
end

-- `computed` has the message, the fix and each change's value, with nil for one that is unknown.
function actions.take(job, changes, computed)
  for i = 1, computed.n do
    if computed[i] == nil then return end
  end
  job.unknown = {}
  for i, change in ipairs(changes) do change.value = computed[i + 2] end
  if #changes > 0 then use("changes").apply(job, changes) end
  return computed[1], computed[2]
end

return actions
