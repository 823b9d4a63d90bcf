# PyTorch on a share of any card.  gpuctl simulate examples/pods.json examples/pytorch.yaml
apiVersion: v1
kind: Pod
metadata: {name: pytorch}
spec:
  restartPolicy: Never
  containers:
  - name: main
    image: pytorch/pytorch
    command: [python, -c]
    args:
    - |
      import os, torch

      # This covers only PyTorch's allocator, so a tenth of the share is left for the CUDA context.
      fraction = 0.9 * float(os.environ["GPUCTL_MEMORY_FRACTION"])
      for device in range(torch.cuda.device_count()):
          torch.cuda.set_per_process_memory_fraction(fraction, device)

      matrix = torch.rand(8192, 8192, device="cuda")
      print((matrix @ matrix).mean().item())
    resources:
      limits: {gpuctl.io/memory: 6Gi}
