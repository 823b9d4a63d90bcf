{{/* What the three kinds of pod share, as in gpuctl/install/workloads.py. */}}

{{/* Takes the component. */}}
{{- define "gpuctl.labels" -}}
app.kubernetes.io/name: gpuctl
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes a map of labels. `--set` makes a boolean of true, which a label cannot be. */}}
{{- define "gpuctl.asLabels" -}}
{{- $labels := dict }}
{{- range $key, $value := . }}{{ $_ := set $labels $key (toString $value) }}{{ end }}
{{- toYaml $labels }}
{{- end }}

{{/*
A pod's annotations. Takes the root, the component and those of its own. The digest is of what the
component reads, so that a change restarts only the pods that it concerns.
*/}}
{{- define "gpuctl.annotations" -}}
{{- $root := index . 0 }}
{{- $component := index . 1 }}
{{- $keys := get (include "gpuctl.facts" $root | fromYaml).readBy $component }}
{{- $read := dict }}
{{- range $key, $value := include "gpuctl.changedSettings" $root | fromJson }}
  {{- if has $key $keys }}{{ $_ := set $read $key $value }}{{ end }}
{{- end }}
{{- $files := dict "gpuctl.yaml" $read }}
{{- if eq $component "scheduler" }}
  {{- $_ := set $files "scheduler.yaml" (include "gpuctl.schedulerConfig" $root | fromYaml) }}
{{- end }}
{{- $all := dict }}
{{- range $key, $value := $root.Values.podAnnotations }}
  {{- $_ := set $all $key (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}
{{- $digest := dict "gpuctl.io/settings-digest" (toRawJson $files | sha256sum | trunc 16) }}
{{- mergeOverwrite $all $digest (index . 2) | toYaml }}
{{- end }}

{{/* The start of a pod's spec, ending in its volumes. Takes the root and the component. */}}
{{- define "gpuctl.pod" -}}
{{- $root := index . 0 -}}
serviceAccountName: gpuctl-{{ index . 1 }}
enableServiceLinks: false
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 0 }}
{{- end }}
volumes:
- {name: settings, configMap: {name: gpuctl}}
- {name: tmp, emptyDir: {}}
{{- end }}

{{/* A Deployment, ending in its pod's volumes. Takes the root and the component. */}}
{{- define "gpuctl.deployment" -}}
{{- $root := index . 0 }}
{{- $component := index . 1 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuctl-{{ $component }}
  namespace: {{ quote $root.Release.Namespace }}
  labels: {{- include "gpuctl.labels" $component | nindent 4 }}
spec:
  replicas: {{ $root.Values.replicas }}
  {{- if and $root.Values.hostNetwork (eq $component "scheduler") }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels: {{- include "gpuctl.labels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuctl.labels" $component | nindent 8 }}
      {{- $own := dict "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" "tmp" }}
      annotations: {{- include "gpuctl.annotations" (list $root $component $own) | nindent 8 }}
    spec:
      priorityClassName: gpuctl-critical
      affinity:
        {{- with $root.Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if not (hasKey ($root.Values.affinity | default dict) "podAntiAffinity") }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              matchLabelKeys: [pod-template-hash]
              labelSelector:
                matchLabels: {{- include "gpuctl.labels" $component | nindent 18 }}
        {{- end }}
      {{- with $root.Values.nodeSelector }}
      nodeSelector: {{- include "gpuctl.asLabels" . | nindent 8 }}
      {{- end }}
      {{- with $root.Values.tolerations }}
      tolerations: {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- include "gpuctl.pod" . | nindent 6 }}
{{- end }}

{{/* Takes the port and the scheme. */}}
{{- define "gpuctl.probes" -}}
{{- $at := printf "port: %v, scheme: %s" (index . 0) (index . 1) -}}
startupProbe:
  httpGet: {path: /healthz, {{ $at }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, {{ $at }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, {{ $at }}}
  periodSeconds: 3
  timeoutSeconds: 5
  failureThreshold: 3
{{- end }}

{{- define "gpuctl.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
  runAsNonRoot: true
  runAsUser: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "gpuctl.mounts" -}}
volumeMounts:
- {name: settings, mountPath: /etc/gpuctl, readOnly: true}
- {name: tmp, mountPath: /tmp}
{{- end }}

{{/* The start of a program's container, ending in its args. Takes the root and the command. */}}
{{- define "gpuctl.container" -}}
{{- $root := index . 0 }}
{{- $command := index . 1 }}
{{- $image := $root.Values.image }}
{{- $ports := include "gpuctl.ports" $root | fromJson -}}
name: {{ $command }}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
resources: {{- get $root.Values.resources $command | default dict | toYaml | nindent 2 }}
{{ include "gpuctl.probes" (list $ports.metrics "HTTP") }}
ports:
{{- range $name := ternary (list "metrics" "webhook" "usage") (list "metrics") (eq $command "serve") }}
{{- with get $ports $name }}
- {name: {{ $name }}, containerPort: {{ . }}}
{{- end }}
{{- end }}
args:
- {{ $command }}
- --config=/etc/gpuctl/gpuctl.yaml
- --namespace={{ $root.Release.Namespace }}
- --metrics-listen=:{{ $ports.metrics }}
- --metrics-auth={{ (include "gpuctl.changedSettings" $root | fromJson).metricsAuth | default "token" }}
{{- end }}
