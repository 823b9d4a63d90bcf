{{- if .Values.podMonitor.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuctl-metrics
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuctl.labels" "metrics" | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuctl-metrics
  labels: {{- include "gpuctl.labels" "metrics" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuctl-metrics}
subjects:
- {kind: ServiceAccount, name: gpuctl-metrics, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: gpuctl-metrics
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuctl.labels" "metrics" | nindent 4 }}
  annotations: {kubernetes.io/service-account.name: gpuctl-metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpuctl
  namespace: {{ quote .Release.Namespace }}
  {{- $labels := mergeOverwrite (include "gpuctl.labels" "metrics" | fromYaml) (.Values.podMonitor.labels | default dict) }}
  labels: {{- include "gpuctl.asLabels" $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuctl
  podMetricsEndpoints:
  - port: metrics
    honorLabels: true
    authorization:
      credentials: {name: gpuctl-metrics, key: token}
{{- end }}
