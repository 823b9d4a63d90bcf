{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpuctl
  namespace: {{ quote .Release.Namespace }}
  {{- $labels := mergeOverwrite (include "gpuctl.labels" "metrics" | fromYaml) (.Values.prometheusRule.labels | default dict) }}
  labels: {{- include "gpuctl.asLabels" $labels | nindent 4 }}
spec: {{- include "gpuctl.alerts" . | nindent 2 }}
{{- end }}
