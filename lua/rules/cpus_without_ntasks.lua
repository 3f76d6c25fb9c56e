-- With -c and no task count, srun starts as many tasks as fit, which on whole cores or nodes is more than one.
return function(request, _, site)
  local cpus = request:get("cpus-per-task")
  -- An srun that creates its job starts one task on each node.
  if request.command == "srun" or not cpus or request:any((unpack or table.unpack)(site.task_count_options)) then
    return
  end
  local fix = (request:number("nodes") or 1) > 1 and "--ntasks-per-node=1" or "--ntasks=1"
  return "-c " .. cpus .. " without -n: a bare srun may run the program twice or more", "add " .. fix
end
