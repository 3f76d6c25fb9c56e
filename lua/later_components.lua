-- Slurm carries an option such as --mem over to a heterogeneous job's later components, where it may meet a rival.
local use = ...

-- Their options, as one text. A script on standard input cannot be read.
local function later_components(job)
  local process = use("process")
  local text = (table.concat(process.command_line(), " ") .. " "):match(" : (.*)") or ""
  local script = job.command == "sbatch" and not job:any("wrap") and job.argv[1]
  if script then
    local directives = {}
    for line in process.read(script):gmatch("\n#SBATCH([^\n]*)") do directives[#directives + 1] = line end
    local all = table.concat(directives, " "):lower() .. " "
    text = text .. (all:match("hetjob%s(.*)") or all:match("packjob%s(.*)") or "")
  end
  return text
end

-- With no option's name, it tells whether there are any.
return function(job, name, rivals)
  job.known.later = job.known.later or later_components(job)
  if not name then return job.known.later:find("%S") ~= nil end
  for typed in job.known.later:gmatch("%-%-([%w-]+)") do
    for _, rival in ipairs(rivals) do
      if typed ~= name and rival:sub(1, #typed) == typed then return rival end
    end
  end
end
