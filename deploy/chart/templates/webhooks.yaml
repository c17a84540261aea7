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
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    namespaceSelector:
      matchExpressions:
        - { key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Release.Namespace }}, kube-system] }
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
      - { apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE] }
      - { apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE] }
      - { apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE] }
      - { apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [CREATE, UPDATE] }
    matchConditions:
      # An object that names a key of ours and has not opted out, or a pod that carries our annotations.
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
  # Turns Succeeded into Failed for a pod that Slurm stopped. Without an answer the pod's kubelet must try again.
  - name: success.k8s-slurm-injector.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    objectSelector:
      matchExpressions: [{ key: k8s-slurm-injector/status, operator: Exists }]
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE] }
    matchConditions:
      - name: succeeded-though-stopped
        expression: >-
          object.status.?phase.orValue('') == 'Succeeded' && object.spec.restartPolicy != 'Always' && (
            oldObject.status.?conditions.orValue([]).exists(condition,
              condition.type == 'DisruptionTarget' && condition.?reason.orValue('').startsWith('Slurm')) ||
            object.status.?initContainerStatuses.orValue([]).exists(init, init.name == 'slurm-shim' &&
              [init.?state.?terminated.?message, init.?lastState.?terminated.?message].exists(message,
                message.orValue('').contains('Slurm stopped the pod at '))))
  # Checks an edit of a waiting pod. The policy leaves these annotations to us, so without an answer they cannot change.
  - name: edits.k8s-slurm-injector.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    objectSelector:
      matchExpressions: [{ key: k8s-slurm-injector/status, operator: Exists }]
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE] }
    matchConditions:
      - name: edited
        expression: >-
          ['k8s-slurm-injector/time', 'k8s-slurm-injector/partition', 'k8s-slurm-injector/edit'].exists(name,
            object.metadata.?annotations[?name] != oldObject.metadata.?annotations[?name])
  # Lets a pod's manifest be applied again. Without an answer the API server refuses the change, as it would any other.
  - name: reapply.k8s-slurm-injector.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE] }
    matchConditions:
      - name: spec-that-we-edited
        expression: >-
          request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:k8s-slurm-injector' &&
          ['k8s-slurm-injector/status', 'k8s-slurm-injector/rules', 'k8s-slurm-injector/reason'].exists(name,
            name in oldObject.metadata.?annotations.orValue({})) &&
          object.spec != oldObject.spec
  # Warns of a key with a wrong prefix, or on a Namespace. Nothing depends on the answer.
  - name: hints.k8s-slurm-injector.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [CREATE, UPDATE] }
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
      - { apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE] }
      - { apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [CREATE, UPDATE] }
    matchConditions:
      - name: misplaced-key
        expression: >-
          [object, object.?spec.?template.orValue({}), object.?spec.?jobTemplate.?spec.?template.orValue({})].exists(level,
            [level.?metadata.?labels.orValue({}), level.?metadata.?annotations.orValue({})].exists(names,
              names.exists(name, name.contains('slurm-injector') && (request.kind.kind == 'Namespace' ||
                !name.matches('^k8s-slurm-injector(/|.io/(creator|minicluster|part|headless)$)')))))
  # Hands the keys of an operator's object down to its templates. Without an answer its pods would run outside Slurm.
  - name: inheritance.k8s-slurm-injector.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    namespaceSelector:
      matchExpressions:
        - { key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Release.Namespace }}, kube-system] }
    rules:
      - { apiGroups: [jobset.x-k8s.io], apiVersions: [v1alpha2], resources: [jobsets], operations: [CREATE, UPDATE] }
      - { apiGroups: [leaderworkerset.x-k8s.io], apiVersions: [v1], resources: [leaderworkersets], operations: [CREATE, UPDATE] }
      - { apiGroups: [ray.io], apiVersions: [v1], resources: [rayclusters, rayjobs, rayservices], operations: [CREATE, UPDATE] }
      - { apiGroups: [kubeflow.org], apiVersions: [v1, v2beta1], resources: [mpijobs, pytorchjobs, tfjobs], operations: [CREATE, UPDATE] }
      - { apiGroups: [trainer.kubeflow.org], apiVersions: [v1alpha1], resources: [trainjobs], operations: [CREATE, UPDATE] }
    matchConditions:
      - name: has-own-keys
        expression: >-
          [object, oldObject].exists(side, side != null &&
            [side.metadata.?labels.orValue({}), side.metadata.?annotations.orValue({})].exists(names,
              names.exists(name, name.startsWith('k8s-slurm-injector/'))))
      # Scaling, or removing a finalizer, must work while the webhook is down.
      - name: keys-or-copies-changed
        expression: >-
          request.operation == 'CREATE' ||
          [[object, oldObject].map(side, [side.?spec.orValue({})].map(spec, [
            dyn([{'template': side}]),
            spec.?replicatedJobs.orValue([]),
            dyn(spec.?runtimePatches.orValue([]).map(patch, patch.?trainingRuntimeSpec.orValue({}))),
            dyn(['leaderTemplate', 'workerTemplate'].map(name, {'template': spec.?leaderWorkerTemplate[?name].orValue({})})),
            dyn([spec, spec.?rayClusterSpec.orValue({}), spec.?rayClusterConfig.orValue({})].map(ray,
              ray.?headGroupSpec.orValue({}))),
            spec.?workerGroupSpecs.orValue([]),
            spec.?rayClusterSpec.?workerGroupSpecs.orValue([]),
            spec.?rayClusterConfig.?workerGroupSpecs.orValue([]),
            dyn(['Launcher', 'Master', 'Chief', 'Worker', 'PS', 'Evaluator'].map(name,
              spec.?mpiReplicaSpecs.or(spec.?pytorchReplicaSpecs).or(spec.?tfReplicaSpecs)[?name].orValue({})))
          ].map(roles, roles.map(role,
            [role.?template.?metadata.?labels.orValue({}), role.?template.?metadata.?annotations.orValue({})]))))
          ].exists(sides, sides[0] != sides[1])
  # Checks the templates of an operator's object, and a MiniCluster as its controller will. Their pods are checked anyway.
  - name: operators.k8s-slurm-injector.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    rules:
      - { apiGroups: [jobset.x-k8s.io], apiVersions: [v1alpha2], resources: [jobsets], operations: [CREATE, UPDATE] }
      - { apiGroups: [leaderworkerset.x-k8s.io], apiVersions: [v1], resources: [leaderworkersets], operations: [CREATE, UPDATE] }
      - { apiGroups: [ray.io], apiVersions: [v1], resources: [rayclusters, rayjobs, rayservices], operations: [CREATE, UPDATE] }
      - { apiGroups: [kubeflow.org], apiVersions: [v1, v2beta1], resources: [mpijobs, pytorchjobs, tfjobs], operations: [CREATE, UPDATE] }
      - { apiGroups: [k8s-slurm-injector.io], apiVersions: [v1alpha1], resources: [miniclusters], operations: [CREATE] }
    matchConditions:
      - name: spec-changed
        expression: request.operation == 'CREATE' || object.?spec != oldObject.?spec
  # Warns of a gang that a change of its replicas would keep from being whole.
  - name: scaling.k8s-slurm-injector.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    rules:
      - { apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [UPDATE] }
    matchConditions:
      - name: gang-rescaled
        expression: >-
          object.spec != oldObject.spec && object.spec.template == oldObject.spec.template &&
          [object.spec.template.metadata].exists(pod, [pod.?labels.orValue({}), pod.?annotations.orValue({})].exists(names,
            'k8s-slurm-injector/gang' in names))
  # Refuses the Accounts and Users that the settings forbid. It changes nothing.
  - name: accounting.k8s-slurm-injector.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: { name: k8s-slurm-injector, namespace: {{ .Release.Namespace }}, path: /wh/mutating/injectsidecar }
    rules:
      - apiGroups: [k8s-slurm-injector.io]
        apiVersions: [v1alpha1]
        resources: [accounts, users]
        operations: [CREATE, UPDATE]
    matchConditions:
      # Removing a finalizer must work while the webhook is down.
      - name: spec-changed
        expression: request.operation == 'CREATE' || object.?spec != oldObject.?spec
      # Helm makes its own before the webhook runs with the new settings. The controller checks them all the same.
      - name: not-from-the-chart
        expression: >-
          request.namespace != '{{ .Release.Namespace }}' ||
          object.metadata.?labels[?'app.kubernetes.io/part-of'].orValue('') != 'k8s-slurm-injector'
