# A container reads the grant from its pod's annotations whenever it restarts. This holds while the webhook is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: k8s-slurm-injector-freeze
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status, pods/resize], operations: [UPDATE] }
    # It takes the pod before the change or after. Unlike an expression, it costs other pods nothing.
    objectSelector:
      matchExpressions: [{ key: k8s-slurm-injector/status, operator: Exists }]
  matchConditions:
    # Most updates are the kubelet's, and one of the status cannot change the spec.
    - name: more-than-status
      expression: >-
        request.?subResource.orValue('') != 'status' || object.metadata.?labels != oldObject.metadata.?labels ||
        object.metadata.?annotations != oldObject.metadata.?annotations
    - name: not-the-webhook
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:k8s-slurm-injector'
  variables:
    - name: names
      expression: >-
        [[object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})],
         [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]]
    # The webhook's entry `edits` judges each change to these, and fails closed. It does not see subresources.
    - name: editable
      expression: >-
        ['k8s-slurm-injector/time', 'k8s-slurm-injector/partition', 'k8s-slurm-injector/edit'].filter(name,
          request.?subResource.orValue('') == '')
    - name: images
      expression: >-
        [object, oldObject].map(pod,
          pod.spec.?initContainers.orValue([]).filter(c, c.name in ['slurm-shim', 'slurm-wait']).map(c, c.image))
    - name: gated
      expression: >-
        [object, oldObject].map(pod,
          pod.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'k8s-slurm-injector/placement'))
  validations:
    - expression: >-
        [0, 1].all(kind, [variables.names[kind]].all(pair, pair.all(side, side.all(name,
          !name.startsWith('k8s-slurm-injector/') || pair[0][?name] == pair[1][?name] ||
          kind == 1 && name in variables.editable))))
      message: >-
        the k8s-slurm-injector/ labels and annotations of a pod are its Slurm request and grant, and cannot change,
        but for the annotations time and partition of a pod that waits
    - expression: variables.images[0] == variables.images[1]
      message: the images of slurm-shim and slurm-wait cannot change
    - expression: variables.gated[0] == variables.gated[1]
      message: the gate k8s-slurm-injector/placement is lifted when Slurm starts the pod's job
    - expression: request.?subResource.orValue('') != 'resize'
      message: Slurm cannot resize a job, so make a new pod instead
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: k8s-slurm-injector-freeze
spec:
  policyName: k8s-slurm-injector-freeze
  validationActions: [Deny]
---
# The API server copies a Binding's annotations and labels to the pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: k8s-slurm-injector-bindings
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [bindings, pods/binding], operations: [CREATE] }
  validations:
    - expression: >-
        [object.metadata.?labels.orValue({}), object.metadata.?annotations.orValue({})].all(names,
          names.all(name, !name.startsWith('k8s-slurm-injector/')))
      message: a Binding cannot carry k8s-slurm-injector/ labels or annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: k8s-slurm-injector-bindings
spec:
  policyName: k8s-slurm-injector-bindings
  validationActions: [Deny]
