{{- if and .Values.createNamespace (not (has .Release.Namespace (list "default" "kube-system"))) }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote .Release.Namespace }}
  labels:
    {{- include "gpuctl.labels" "namespace" | nindent 4 }}
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
