# vLLM on a share of any card.  gpuctl simulate examples/pods.json examples/vllm.yaml
apiVersion: v1
kind: Pod
metadata: {name: vllm}
spec:
  containers:
  - name: main
    image: vllm/vllm-openai
    command: [sh, -c]
    # A tenth of the share is left for the CUDA context, as vLLM leaves a tenth of a whole card.
    args:
    - >-
      exec vllm serve Qwen/Qwen2.5-1.5B-Instruct --max-model-len 8192
      --gpu-memory-utilization "$(python3 -c "print(0.9 * $GPUCTL_MEMORY_FRACTION)")"
    ports: [{containerPort: 8000}]
    resources:
      limits: {gpuctl.io/memory: 8Gi}
