# The API server admits a pod under a ResourceQuota by raising the quota's status.used, which lacks the GPUs of pods under
# Slurm. The leader records those in an annotation, and this refuses a rise that leaves no room for them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: k8s-slurm-injector-quota
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [resourcequotas/status], operations: [UPDATE] }
  matchConditions:
    # The quota controller only reports what exists.
    - name: admits-a-pod
      expression: request.userInfo.username == 'system:apiserver'
    - name: has-our-count
      expression: oldObject.metadata.?annotations['k8s-slurm-injector/used'].hasValue()
  variables:
    - name: amounts
      expression: >-
        [dyn(oldObject).status.?used.orValue({}), dyn(object).status.?used.orValue({}), dyn(object).status.?hard.orValue({})]
    # Each is a resource and our count of it.
    - name: exceeded
      expression: >-
        oldObject.metadata.annotations['k8s-slurm-injector/used'].split(',').map(entry, entry.split('=')).filter(ours,
          size(ours) == 2 && isQuantity(ours[1]) && variables.amounts.all(amounts, ours[0] in amounts) &&
          quantity(variables.amounts[1][ours[0]]).isGreaterThan(quantity(variables.amounts[0][ours[0]])) &&
          quantity(variables.amounts[1][ours[0]]).add(quantity(ours[1])).isGreaterThan(quantity(variables.amounts[2][ours[0]])))
  validations:
    - expression: size(variables.exceeded) == 0
      reason: Forbidden
      messageExpression: >-
        'exceeded quota: pods under Slurm have ' + variables.exceeded[0][1] + ' of its ' + variables.exceeded[0][0] +
        ', which leaves too few for this pod: wait for them to end, or have the quota raised'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: k8s-slurm-injector-quota
spec:
  policyName: k8s-slurm-injector-quota
  validationActions: [Deny]
