-- Counting the tasks of an array, and the nodes of a hostlist.
local lists = {}
local LONGEST_ITEM = 40 -- matching takes cubic time

-- How many different numbers there are in "1-9:2,4". nil if it is not such a list, or is too long to count.
function lists.count_numbers(text)
  local seen, count = {}, 0
  for item in text:gmatch("[^,]+") do
    local first, last, step = (#item < LONGEST_ITEM and item or ""):match("^(%d+)%-?(%d*):?(%d*)$")
    if not first then return nil end
    first, last, step = tonumber(first), tonumber(last) or tonumber(first), tonumber(step) or 1
    if last < first or step < 1 then return nil end
    if item == text then return math.floor((last - first) / step) + 1 end
    if count + (last - first) / step > 1e5 then return nil end
    for number = first, last, step do
      if not seen[number] then seen[number], count = true, count + 1 end
    end
  end
  return count
end

-- The nodes in "n[1-2]" or "n1,n2". nil for a file, and for a list in which names could repeat unseen.
function lists.count_hosts(text)
  local numbers = text:match("^[%w_.-]*%[([%d,-]+)%][%w_.-]*$")
  if numbers then return lists.count_numbers(numbers) end
  if not text:match("^[%w_.,-]+$") then return nil end
  local seen, count = {}, 0
  for name in text:gmatch("[^,]+") do
    if not seen[name] then seen[name], count = true, count + 1 end
  end
  return count
end

return lists
