-- Flux numbers a pod's cores from 0, and so would bind the tasks of every pod on a node to the same few.
if shell.options["cpu-affinity"] == nil then shell.options["cpu-affinity"] = "off" end
