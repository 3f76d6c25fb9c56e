-- Between the fields of the controller's request and sbatch's options, whose values are as a cli_filter sees them.
-- tests/cluster/test_enforce_facts.py holds the two sides equal on every release.
local use, site = ...
local values, fields = use("values"), {}
local SHORT, LONG, INFINITE, NICE_OFFSET = 65534, 4294967294, 4294967295, 2147483648
local PREFIX = site.quirks.gres_has_slash_prefix and "gres/" or site.quirks.gres_has_colon_prefix and "gres:" or ""

-- Each field, with what it is if it is not given.
fields.UNSET = { min_mem_per_cpu = false, min_mem_per_node = false }
for unset, names in pairs({
  [SHORT] = [[contiguous cores_per_socket cpus_per_task mail_type ntasks_per_core ntasks_per_node ntasks_per_socket
    ntasks_per_tres pn_min_cpus reboot requeue shared sockets_per_node threads_per_core]],
  [LONG] = "max_nodes min_cpus min_nodes nice num_tasks pn_min_tmp_disk priority time_limit time_min",
  [""] = [[account array_inx comment cpus_per_tres dependency exc_nodes features licenses mail_user mem_per_tres name
    partition prefer qos req_nodes reservation std_err std_out tres_per_job tres_per_node tres_per_socket tres_per_task
    wckey work_dir]],
}) do
  for name in names:gmatch("%S+") do fields.UNSET[name] = unset end
end

-- The fields that are given, as a plain table. In an update, an empty text clears its field.
function fields.copy(request, wanted)
  local copy = {}
  for name, unset in pairs(wanted or fields.UNSET) do
    local value = request[name]
    if value ~= unset or unset == "" then copy[name] = value end
  end
  return copy
end

-- Slurm refuses these if they have over 1,024 characters, but only once its Lua has run.
local LONGEST_TEXT, SHORT_TEXTS = 2048, { "partition", "qos", "features", "licenses", "cpus_per_tres", "mem_per_tres",
  "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }

-- The first field that is too long for the rules to read quickly.
function fields.overlong(given)
  for _, name in ipairs(SHORT_TEXTS) do
    if #(given[name] or "") > LONGEST_TEXT then return name end
  end
end

local function digits(number) return ("%.0f"):format(number) end

-- An option has `field`, `show` to make its text from the field's value, and `parse` if a rule may set it.
local function text(field) return { field = field, parse = tostring, show = tostring } end

local function count(field)
  return { field = field, parse = tonumber, show = function(number) return number > 0 and digits(number) or nil end }
end

local function flag(field, when)
  local function show(number) return number == when and "set" or nil end
  return { field = field, parse = function() return when end, show = show }
end

local function size(field, unit)
  local function show(mib)
    if mib == 0 then return "0?" end
    local place = 1
    while mib % 1024 == 0 and place < 4 do mib, place = mib / 1024, place + 1 end
    return digits(mib) .. ({ "", "G", "T", "P" })[place]
  end
  return { field = field, unit = unit, parse = function(value) return math.ceil(values.mib(value)) end, show = show }
end

local function time(field)
  local function show(minutes)
    if minutes == INFINITE then return "UNLIMITED" end
    if minutes == 0 then return field == "time_limit" and "UNLIMITED" or nil end
    local days = math.floor(minutes / 1440)
    local clock = ("%02.0f:%02.0f:00"):format(math.floor(minutes % 1440 / 60), minutes % 60)
    return days > 0 and digits(days) .. "-" .. clock or clock
  end
  return { field = field, show = show, parse = function(value) return math.min(values.minutes(value), INFINITE) end }
end

local function with_prefix(list) return (list:gsub("[^,]+", PREFIX .. "%0")) end

local function gpus(field)
  local function show(list)
    local typed = values.gpus_of_gres(values.last_of_each_kind(list))
    return typed ~= "" and typed or nil
  end
  local function parse(value, old)
    local items = {}
    for item in (old or ""):gmatch("[^,]+") do
      if values.gpus_of_gres(item) == "" then items[#items + 1] = item end
    end
    local colon = field == "tres_per_task" and PREFIX == "gres/" and "=" or ":"
    for item in (value or ""):gmatch("[^,]+") do
      local kind, number = ("gpu:" .. item):match("^(.*):(%d+)$")
      items[#items + 1] = PREFIX .. (kind or "gpu:" .. item) .. colon .. (number or 1)
    end
    return table.concat(items, ",")
  end
  return { field = field, show = show, parse = parse, is_part = true }
end

local function per_gpu(field, plain)
  return {
    field = field,
    show = function(list) return list:find("%d$") and plain.show(tonumber(list:match("%d+$"))) or nil end,
    parse = function(value) return PREFIX .. "gpu:" .. digits(plain.parse(value)) end,
  }
end

local SHARING = { [0] = "exclusive", [2] = "user", [3] = "mcs", [4] = "topo" }
local SHARED = { exclusive = 0, user = 2, mcs = 3, topo = 4 }
-- Each kind of mail with its bit, in the order in which Slurm lists them.
local MAIL = "ARRAY_TASKS=9 INVALID_DEPEND=10 BEGIN=0 END=1 FAIL=2 REQUEUE=3 STAGE_OUT=8 TIME_LIMIT_50=7 "
  .. "TIME_LIMIT_80=6 TIME_LIMIT_90=5 TIME_LIMIT=4"

local function show_mail(bits)
  if bits == 0 then return nil end
  local names = {}
  for name, bit in MAIL:gmatch("(%S+)=(%d+)") do
    if math.floor(bits / 2 ^ tonumber(bit)) % 2 == 1 then names[#names + 1] = name end
  end
  return table.concat(names, ",")
end

local function parse_mail(list)
  local wanted = ("," .. list:upper() .. ","):gsub(",ALL,", ",INVALID_DEPEND,BEGIN,END,FAIL,REQUEUE,STAGE_OUT,")
  local bits = 0
  for name, bit in MAIL:gmatch("(%S+)=(%d+)") do
    if wanted:find("," .. name .. ",", 1, true) then bits = bits + 2 ^ tonumber(bit) end
  end
  return bits
end

local OPTIONS = {
  array = text("array_inx"),
  chdir = text("work_dir"),
  constraint = text("features"),
  contiguous = flag("contiguous", 1),
  ["cores-per-socket"] = count("cores_per_socket"),
  ["cpus-per-gpu"] = per_gpu("cpus_per_tres", count()),
  ["cpus-per-task"] = count("cpus_per_task"),
  error = text("std_err"),
  exclude = text("exc_nodes"),
  exclusive = {
    field = "shared",
    show = function(number) return SHARING[number] end,
    parse = function(word) return SHARED[word] or 0 end,
  },
  gpus = gpus("tres_per_job"),
  ["gpus-per-node"] = gpus("tres_per_node"),
  ["gpus-per-socket"] = gpus("tres_per_socket"),
  ["gpus-per-task"] = gpus("tres_per_task"),
  gres = {
    field = "tres_per_node",
    show = values.last_of_each_kind,
    parse = function(list) return list == "none" and "" or with_prefix(values.without_gres_prefix(list)) end,
  },
  hold = flag("priority", 0),
  ["job-name"] = text("name"),
  ["mail-type"] = { field = "mail_type", show = show_mail, parse = parse_mail },
  ["mail-user"] = text("mail_user"),
  mem = size("min_mem_per_node", "memory"),
  ["mem-per-cpu"] = size("min_mem_per_cpu", "memory"),
  ["mem-per-gpu"] = per_gpu("mem_per_tres", size()),
  mincpus = count("pn_min_cpus"),
  nice = {
    field = "nice",
    show = function(number) return digits(number - NICE_OFFSET) end,
    parse = function(value) return tonumber(value) + NICE_OFFSET end,
  },
  ["no-requeue"] = flag("requeue", 0),
  nodelist = text("req_nodes"),
  nodes = {
    field = "min_nodes",
    show = function(least, given)
      local most = given.max_nodes or 0
      if most > 0 then return digits(least) .. (most > least and "-" .. digits(most) or "") end
    end,
    parse = function(value) return tonumber(value:match("^%d+")) end,
  },
  ntasks = count("num_tasks"),
  ["ntasks-per-core"] = count("ntasks_per_core"),
  ["ntasks-per-gpu"] = count("ntasks_per_tres"),
  ["ntasks-per-node"] = count("ntasks_per_node"),
  ["ntasks-per-socket"] = count("ntasks_per_socket"),
  output = text("std_out"),
  oversubscribe = flag("shared", 1),
  reboot = flag("reboot", 1),
  requeue = flag("requeue", 1),
  ["sockets-per-node"] = count("sockets_per_node"),
  ["threads-per-core"] = count("threads_per_core"),
  time = time("time_limit"),
  ["time-min"] = time("time_min"),
  tmp = size("pn_min_tmp_disk"),
}
for name in ("account comment dependency licenses partition prefer qos reservation wckey"):gmatch("%S+") do
  OPTIONS[name] = text(name)
end
fields.OPTIONS = OPTIONS

local OF_FIELD = {}
for name, option in pairs(OPTIONS) do
  OF_FIELD[option.field] = OF_FIELD[option.field] or {}
  OF_FIELD[option.field][name] = option.show
end

-- No fact rests on these, and Slurm searches its names for each read. So they are read only if a rule names them.
local ONLY_IF_NAMED = [[comment contiguous dependency exc_nodes mail_type mail_user nice pn_min_tmp_disk prefer priority
  reboot requeue std_err std_out time_min wckey]]
fields.OF_RULES = {}
for name, unset in pairs(fields.UNSET) do fields.OF_RULES[name] = unset end
for name in (site.named_options and ONLY_IF_NAMED or ""):gmatch("%S+") do
  local is_named = false
  for option in pairs(OF_FIELD[name]) do
    is_named = is_named or site.named_options[option] or use("option_forms")[option] ~= nil
  end
  if not is_named then fields.OF_RULES[name] = nil end
end

-- The options that these fields come to.
function fields.read(given)
  local options = {}
  for field, value in pairs(fields.overlong(given) and {} or given) do
    if OF_FIELD[field] and value ~= "" then
      for name, show in pairs(OF_FIELD[field]) do options[name] = show(value, given) end
    end
  end
  options["cpus-per-task"] = options["cpus-per-task"] or (given.tres_per_task or ""):match("%f[%w]cpu[:=](%d+)")
  return options
end

-- Sets an option in these fields, or takes it away if `value` is nil.
function fields.write(given, name, value)
  local option = OPTIONS[name]
  if option.unit == "memory" then given.min_mem_per_node, given.min_mem_per_cpu = nil, nil end
  given[option.field] = (value or option.is_part) and option.parse(value, option.is_part and given[option.field] or nil)
    or nil
  if name == "nodes" then given.max_nodes = value and tonumber(value:match("%d+$")) end
  if name == "cpus-per-task" and given.tres_per_task then
    given.tres_per_task = given.tres_per_task:gsub("%f[%w]cpu[:=]%d+", value and "cpu=" .. value or "")
  end
end

-- Whether setting one of these options takes the other away.
function fields.replaces(name, other)
  local a, b = OPTIONS[name], OPTIONS[other]
  return b ~= nil and (a.unit or a.field) == (b.unit or b.field)
end

-- The CPUs that sbatch works out for these fields: on each node, and in all.
function fields.implied_cpus(given)
  local each, per_node = math.max(given.cpus_per_task or 1, 1), math.max(given.ntasks_per_node or 1, 1)
  return each * per_node, each * (given.num_tasks or (given.min_nodes or 1) * per_node)
end

return fields
