{{/*
The policy gpuctl-tenants refuses this object while nodes have GPU pods, so `helm uninstall` then stops
before it has deleted anything. `helm template` sees no cluster, and leaves it out.
*/}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuctl-uninstall
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuctl.labels" "uninstall" | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
