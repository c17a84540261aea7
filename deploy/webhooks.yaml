# The webhook fills in the caBundle, and adds an entry for its target namespaces.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: k8s-slurm-injector-webhook
webhooks:
  - name: inject-slurm-job.d-hayashi.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    # A later webhook may add containers, which need our variables too.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: k8s-slurm-injector, path: /wh/mutating/injectsidecar }
    namespaceSelector:
      matchExpressions:
        - { key: kubernetes.io/metadata.name, operator: NotIn, values: [k8s-slurm-injector, kube-system] }
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
      - { apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE] }
      - { apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE] }
      - { apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE] }
      - { apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [CREATE, UPDATE] }
    matchConditions:
      # An object that names a key of ours and has not opted out, or a pod that carries our marks.
      - name: concerns-us
        expression: >-
          [has(object.spec.jobTemplate) ? [object, object.spec.jobTemplate, object.spec.jobTemplate.spec.template]
            : has(object.spec.template) ? [object, object.spec.template] : [object]].exists(levels,
          [levels[size(levels) - 1]].exists(pod,
          [pod.?spec.?initContainers.orValue([]) + pod.?spec.?containers.orValue([])].exists(containers,
            'k8s-slurm-injector/status' in pod.?metadata.?labels.orValue({}) ||
            containers.exists(c, c.?name.orValue('') == 'slurm-shim') ||
            ((levels.exists(level,
                level.?metadata.?labels.orValue({}).exists(name, name.startsWith('k8s-slurm-injector/')) ||
                level.?metadata.?annotations.orValue({}).exists(name, name.startsWith('k8s-slurm-injector/'))) ||
              containers.exists(c,
                c.?env.orValue([]).exists(e, e.?name.orValue('').startsWith('K8S_SLURM_INJECTOR_')))) &&
            !([pod.?metadata.?labels.orValue({}), pod.?metadata.?annotations.orValue({})].exists(names,
                names[?'k8s-slurm-injector/injection'].orValue('').trim().lowerAscii() in ['disabled', 'false']) ||
              containers.exists(c, c.?env.orValue([]).exists(e,
                e.?name.orValue('') == 'K8S_SLURM_INJECTOR_INJECTION' &&
                e.?value.orValue('').trim().lowerAscii() in ['disabled', 'false'])))))))
      # Scaling, or removing a finalizer, must work while the webhook is down.
      - name: template-changed
        expression: >-
          request.operation == 'CREATE' || request.kind.group == '' ||
          (request.kind.group == 'apps' ? object.spec.template != oldObject.spec.template
            : object.spec.jobTemplate != oldObject.spec.jobTemplate ||
              object.metadata.?labels != oldObject.metadata.?labels ||
              object.metadata.?annotations != oldObject.metadata.?annotations)
---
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
  matchConditions:
    - name: marked
      expression: "[object, oldObject].exists(pod, 'k8s-slurm-injector/status' in pod.metadata.?labels.orValue({}))"
    - name: not-the-webhook
      expression: request.userInfo.username != 'system:serviceaccount:k8s-slurm-injector:k8s-slurm-injector'
  variables:
    - name: names
      expression: >-
        [[object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})],
         [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]]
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
        variables.names.all(pair, pair.all(side, side.all(name,
          !name.startsWith('k8s-slurm-injector/') || pair[0][?name] == pair[1][?name])))
      message: the k8s-slurm-injector/ labels and annotations of a pod are its Slurm request and grant, and cannot change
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
