{{- include "gpuctl.deployment" (list . "controller") }}
      containers:
      - {{ include "gpuctl.container" (list . "controller") | indent 8 | trim }}
        {{- include "gpuctl.unprivileged" . | nindent 8 }}
        {{- include "gpuctl.mounts" . | nindent 8 }}
