{{- $ports := include "gpuctl.ports" . | fromJson }}
{{- include "gpuctl.deployment" (list . "scheduler") }}
      {{- with .Values.suppliedTls }}
      - {name: tls, secret: {secretName: {{ quote . }}}}
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      containers:
      - {{ include "gpuctl.container" (list . "serve") | indent 8 | trim }}
        - --listen={{ (include "gpuctl.settings" . | fromJson).listen }}
        - --webhook-listen=:{{ $ports.webhook }}
        - --usage-listen={{ with $ports.usage }}:{{ . }}{{ end }}
        - --replica-name={{ ternary "@hostname" "$(POD_NAME)" .Values.hostNetwork }}
        {{- if .Values.suppliedTls }}
        - --tls-cert-file=/etc/gpuctl-tls/tls.crt
        - --tls-key-file=/etc/gpuctl-tls/tls.key
        - --tls-ca-file=/etc/gpuctl-tls/ca.crt
        {{- else }}
        - --tls-secret=gpuctl-tls
        {{- end }}
        env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        {{- include "gpuctl.unprivileged" . | nindent 8 }}
        {{- include "gpuctl.mounts" . | nindent 8 }}
        {{- if .Values.suppliedTls }}
        - {name: tls, mountPath: /etc/gpuctl-tls}
        {{- end }}
      - name: kube-scheduler
        {{- $usual := print "registry.k8s.io/kube-scheduler:" (include "gpuctl.schedulerVersion" .) }}
        image: {{ .Values.schedulerImage | default $usual | quote }}
        command:
        - kube-scheduler
        - --config=/etc/gpuctl/scheduler.yaml
        - --secure-port={{ $ports.scheduler }}
        resources: {{- get .Values.resources "kube-scheduler" | default dict | toYaml | nindent 10 }}
        {{- include "gpuctl.unprivileged" . | nindent 8 }}
        volumeMounts:
        - {name: settings, mountPath: /etc/gpuctl, readOnly: true}
        {{- include "gpuctl.probes" (list $ports.scheduler "HTTPS") | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: gpuctl
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuctl.labels" "scheduler" | nindent 4 }}
spec:
  selector: {{- include "gpuctl.labels" "scheduler" | nindent 4 }}
  ports:
  {{- $fixed := (include "gpuctl.facts" . | fromYaml).servicePorts }}
  {{- range $name := list "webhook" "usage" }}
  {{- with get $ports $name }}
  - {name: {{ $name }}, port: {{ get $fixed $name }}, targetPort: {{ . }}}
  {{- end }}
  {{- end }}
