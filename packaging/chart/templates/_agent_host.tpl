{{/*
What the agent's pod needs of its host, as in gpuctl/install/agent_host.py.
Takes every setting, and gives YAML with volumes, mounts, env and annotations.
*/}}
{{- define "gpuctl.agentHost" -}}
{{- $podResources := .podResourcesDir | default (print .kubeletDir "/pod-resources") }}
{{- $kubeletRoot := clean $podResources | dir }}
{{- $folders := list
  (list "device-plugins" (print .kubeletDir "/device-plugins"))
  (list "pod-resources" $podResources)
  (list "plugins-registry" (print $kubeletRoot "/plugins_registry" | clean))
  (list "dra-plugin" (print $kubeletRoot "/plugins/gpuctl.io" | clean))
  (list "state" .stateDir)
  (list "cgroups" .cgroupRoot) }}
{{- if or (has .delivery (list "auto" "cdi")) (eq .handOff "dra") }}
  {{- $folders = append $folders (list "cdi" (last .cdiDirs)) }}
{{- end }}
{{- $volumes := list }}
{{- $mounts := list }}
{{- $mounted := list }}
{{- range $folders }}
  {{- $name := first . }}
  {{- $path := last . }}
  {{- if not (has $path $mounted) }}
    {{- $mounted = append $mounted $path }}
    {{- $volumes = append $volumes (dict "name" $name "hostPath" (dict "path" $path "type" "DirectoryOrCreate")) }}
    {{- $mounts = append $mounts (dict "name" $name "mountPath" $path) }}
  {{- end }}
{{- end }}
{{- if and .kubeletCaFile (not (hasPrefix "/var/run/secrets/" .kubeletCaFile)) }}
  {{- $volumes = append $volumes (dict "name" "kubelet-ca" "hostPath" (dict "path" .kubeletCaFile "type" "File")) }}
  {{- $mounts = append $mounts (dict "name" "kubelet-ca" "mountPath" .kubeletCaFile "readOnly" true) }}
{{- end }}
{{- if and .limitLibraryImage (not .limitLibrary) }}
  {{- $folder := dict "path" (print .limitLibraryDir "/image") "type" "DirectoryOrCreate" }}
  {{- $volumes = append $volumes (dict "name" "limit-library" "hostPath" $folder) }}
{{- end -}}
volumes: {{ toJson $volumes }}
mounts: {{ toJson $mounts }}
env:
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
- {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
- {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
- {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
- {name: GPUCTL_HOST_ROOT, value: {{ ternary "/proc/1/root" .hostRoot (eq .hostRoot "/") | quote }}}
annotations:
  nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all
{{- end }}
