# Validation runs after the rules, so a policy can go by the label that podrule-class.yaml gives.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cs101-no-host-ports
spec:
  matchConstraints:
    objectSelector:
      matchLabels: { class: cs101 }
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
  validations:
    - expression: object.spec.containers.all(c, c.?ports.orValue([]).all(port, !has(port.hostPort)))
      message: students of cs101 cannot open host ports
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cs101-no-host-ports
spec:
  policyName: cs101-no-host-ports
  validationActions: [Deny]
