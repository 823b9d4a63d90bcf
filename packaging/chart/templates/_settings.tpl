{{/* What follows from the values and the cluster. gpuctl/install says why each thing is so. */}}

{{/* JSON: the settings that differ from their defaults. */}}
{{- define "gpuctl.changedSettings" -}}
{{- $facts := include "gpuctl.facts" . | fromYaml }}
{{- $changed := dict }}
{{- range $key, $value := .Values.settings }}
  {{- if and (ne (toJson $value) (toJson (get $facts.defaults $key))) (not (has $key $facts.clientOnly)) }}
    {{- $_ := set $changed $key $value }}
  {{- end }}
{{- end }}
{{- if and .Values.runtimeClass (not $changed.podRuntimeClass) }}
  {{- $_ := set $changed "podRuntimeClass" .Values.runtimeClass }}
{{- end }}
{{- toJson $changed }}
{{- end }}

{{/* JSON: every setting. */}}
{{- define "gpuctl.settings" -}}
{{- $all := (include "gpuctl.facts" . | fromYaml).defaults }}
{{- range $key, $value := include "gpuctl.changedSettings" . | fromJson }}
  {{- $_ := set $all $key $value }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{- define "gpuctl.hasUsageApi" -}}
{{- if (include "gpuctl.settings" . | fromJson).usageListen }}yes{{ end }}
{{- end }}

{{- define "gpuctl.hasPools" -}}
{{- if (include "gpuctl.settings" . | fromJson).pools }}yes{{ end }}
{{- end }}

{{- define "gpuctl.recreatesPods" -}}
{{- if (include "gpuctl.settings" . | fromJson).recreatePods }}yes{{ end }}
{{- end }}

{{- define "gpuctl.usesDra" -}}
{{- if eq (include "gpuctl.settings" . | fromJson).handOff "dra" }}yes{{ end }}
{{- end }}

{{/* JSON: by name, the ports of the scheduler's pod. Every program has `metrics`. */}}
{{- define "gpuctl.ports" -}}
{{- $facts := include "gpuctl.facts" . | fromYaml }}
{{- $settings := include "gpuctl.settings" . | fromJson }}
{{- $addresses := dict "extender" $settings.listen "webhook" $settings.webhookListen "usage" $settings.usageListen }}
{{- $_ := set $addresses "metrics" ($settings.metricsListen | default (printf ":%v" $facts.metricsPort)) }}
{{- $ports := dict "scheduler" (ternary $facts.schedulerHostPort $facts.schedulerPort .Values.hostNetwork | int) }}
{{- range $name, $address := $addresses }}
  {{- if $address }}
    {{- $port := splitList ":" $address | last | atoi }}
    {{- if or (lt $port 1024) (gt $port 65535) }}
      {{- fail (printf "settings: the %s address is %s; use a port from 1024 to 65535" $name $address) }}
    {{- end }}
    {{- range $other, $taken := $ports }}
      {{- if eq $taken $port }}
        {{- fail (printf "settings: %s and %s both use port %d; move one of them" $other $name $port) }}
      {{- end }}
    {{- end }}
    {{- $_ := set $ports $name $port }}
  {{- end }}
{{- end }}
{{- toJson $ports }}
{{- end }}

{{/* The tag of kube-scheduler's image. */}}
{{- define "gpuctl.schedulerVersion" -}}
{{- $facts := include "gpuctl.facts" . | fromYaml }}
{{- $version := .Values.kubernetesVersion | default .Capabilities.KubeVersion.Version | toString }}
{{- $version = regexFind "[0-9]+\\.[0-9]+(\\.[0-9]+)?" $version }}
{{- $parts := splitList "." $version }}
{{- $minor := index $parts 1 }}
{{- if lt (atoi $minor) (int $facts.oldestMinor) }}
  {{- fail (printf "Kubernetes is %s; gpuctl needs 1.%v or later. Check kubernetesVersion" $version $facts.oldestMinor) }}
{{- end }}
{{- if and (include "gpuctl.usesDra" .) (lt (atoi $minor) (int $facts.draMinor)) }}
  {{- fail (printf "settings: handOff is dra, which needs Kubernetes 1.%v or later, and this is %s; use device-plugin" $facts.draMinor $version) }}
{{- end }}
{{- if or (eq (len $parts) 2) (and (not .Values.kubernetesVersion) (has $version $facts.badReleases)) }}
  {{- $version = printf "1.%s.%v" $minor (get $facts.goodPatches $minor | default 0) }}
{{- end }}
{{- print "v" $version }}
{{- end }}

{{- define "gpuctl.hasOldKubelets" -}}
{{- $versions := list (include "gpuctl.schedulerVersion" .) }}
{{- if .Values.oldestKubelet }}
  {{- $versions = append $versions (toString .Values.oldestKubelet) }}
{{- else if not .Values.kubernetesVersion }}
  {{- range (lookup "v1" "Node" "" "").items }}
    {{- $versions = append $versions (dig "status" "nodeInfo" "kubeletVersion" "" .) }}
  {{- end }}
{{- end }}
{{- $fine := (include "gpuctl.facts" . | fromYaml).fineGrainedMinor | int }}
{{- range $versions }}
  {{- with regexFind "^v?1\\.[0-9]+" . }}
    {{- if lt (splitList "." . | last | atoi) $fine }}yes{{ end }}
  {{- end }}
{{- end }}
{{- end }}
