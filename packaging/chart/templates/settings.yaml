{{- $facts := include "gpuctl.facts" . | fromYaml }}
{{- $policies := concat $facts.policies .Values.pluginPolicies }}
{{- with .Values.settings.policy }}
  {{- if not (has . $policies) }}
    {{- fail (printf "settings: there is no policy %q; use one of %s, or list your image's in pluginPolicies" . (join ", " $policies)) }}
  {{- end }}
{{- end }}
{{- with .Values.settings.namespace }}
  {{- if not (has . (list $.Release.Namespace $facts.defaults.namespace)) }}
    {{- fail (printf "settings: namespace is %s, but the release is in %s; use Helm's --namespace" . $.Release.Namespace) }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuctl
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuctl.labels" "settings" | nindent 4 }}
data:
  gpuctl.yaml: |
    {{- include "gpuctl.changedSettings" . | fromJson | toYaml | nindent 4 }}
  scheduler.yaml: |
    {{- include "gpuctl.schedulerConfig" . | nindent 4 }}
