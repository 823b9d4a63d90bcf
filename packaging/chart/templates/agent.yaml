{{- $host := include "gpuctl.settings" . | fromJson | include "gpuctl.agentHost" | fromYaml }}
{{- range $host.volumes }}
  {{- $path := dig "hostPath" "path" "/" . }}
  {{- if or (not (isAbs $path)) (has ".." (splitList "/" $path)) }}
    {{- fail (printf "settings: one names the host's %q; write its path from /, without .." $path) }}
  {{- end }}
{{- end }}
{{- $mounted := list "/etc/gpuctl" "/tmp" }}
{{- range $host.mounts }}
  {{- if has (clean .mountPath) $mounted }}
    {{- fail (printf "settings: the agent's pod would mount %s twice; give each setting a folder of its own" .mountPath) }}
  {{- end }}
  {{- $mounted = append $mounted (clean .mountPath) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuctl-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuctl.labels" "agent" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuctl.labels" "agent" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuctl.labels" "agent" | nindent 8 }}
      annotations: {{- include "gpuctl.annotations" (list . "agent" $host.annotations) | nindent 8 }}
    spec:
      priorityClassName: system-node-critical
      hostPID: true
      {{- $selector := merge (dict "gpuctl.io/enabled" "true") .Values.agentNodeSelector }}
      nodeSelector: {{- include "gpuctl.asLabels" $selector | nindent 8 }}
      tolerations:
      - operator: Exists
      {{- with .Values.runtimeClass }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- include "gpuctl.pod" (list . "agent") | nindent 6 }}
      {{- toYaml $host.volumes | nindent 6 }}
      containers:
      - {{ include "gpuctl.container" (list . "agent") | indent 8 | trim }}
        - --node-name=$(NODE_NAME)
        securityContext: {privileged: true, runAsUser: 0}
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        {{- toYaml $host.env | nindent 8 }}
        {{- include "gpuctl.mounts" . | nindent 8 }}
        {{- toYaml $host.mounts | nindent 8 }}
      {{- $settings := include "gpuctl.settings" . | fromJson }}
      {{- if and $settings.limitLibraryImage (not $settings.limitLibrary) }}
      - {{ set (include "gpuctl.facts" . | fromYaml).copier "image" $settings.limitLibraryImage | toJson }}
      {{- end }}
