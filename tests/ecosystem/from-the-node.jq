# Has a controller's Deployment run $program from the node's disk, since the lab can pull no image.
if .kind == "Deployment" then
  .spec.replicas = 1
  | .spec.template.spec.volumes += [{ name: "program", hostPath: { path: $program, type: "File" } }]
  | .spec.template.spec.containers[0] |= (
      .image = "lab.local/busybox:1"
      | .imagePullPolicy = "Never"
      | .command = ["/manager"] + (.command // [])[1:]
      | .volumeMounts += [{ name: "program", mountPath: "/manager", readOnly: true }]
      | .securityContext.runAsUser = 65532
      # A busy machine must not starve or restart it.
      | del(.resources.limits, .livenessProbe)
    )
elif .kind == "APIService" then
  # The lab's API server has no front proxy, and a failed discovery would keep namespaces from being deleted.
  empty
else
  .
end
