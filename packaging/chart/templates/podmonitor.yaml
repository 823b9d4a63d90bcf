{{- if .Values.podMonitor.enabled }}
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
  - {port: metrics, honorLabels: true}
{{- end }}
