-- What cli_filter.lua tells job_submit.lua, at the end of the job's comment. Anyone can write such a note, so it is
-- believed only about what the controller cannot see. Its parts are:
--   given   the options that the user gave, with the values that rules ask for
--   before  the options that the filter set, with what they were
--   told    the rules that have spoken to the user already
--   job     the command, and the rules that the user skips
local note = {}
local PARTS = { "given", "before", "told", "job" }
local AT_THE_END = "^(.*)%[slurmkit:([%w%%_=,;.-]*)%]$"

local function escape(text)
  return (text:gsub("[^%w_.-]", function(byte) return ("%%%02x"):format(byte:byte()) end))
end

local function unescape(text)
  return (text:gsub("%%(%x%x)", function(digits) return string.char(tonumber(digits, 16)) end))
end

-- Each part is a table of texts. `true` stands for a name with no text.
function note.add(comment, parts)
  local texts = {}
  for i, part in ipairs(PARTS) do
    local items = {}
    for name, value in pairs(parts[part]) do
      items[#items + 1] = escape(name) .. (value == true and "" or "=" .. escape(value))
    end
    texts[i] = table.concat(items, ",")
  end
  return (comment or "") .. "[slurmkit:" .. table.concat(texts, ";") .. "]"
end

-- Returns the comment without its note, or nil if nothing is left, and the note if there is one.
function note.take(comment)
  local rest, text = (comment or ""):match(AT_THE_END)
  if not rest then return comment end
  local parts, next_text = {}, (text .. ";"):gmatch("([^;]*);")
  for _, part in ipairs(PARTS) do
    parts[part] = {}
    for name, equals, value in (next_text() or ""):gmatch("([^,=]+)(=?)([^,]*)") do
      parts[part][unescape(name)] = equals == "" or unescape(value)
    end
  end
  return rest ~= "" and rest or nil, parts
end

return note
