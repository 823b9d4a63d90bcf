# A machine for `simulate --nodes` or `agent --emulate`. Paste `nvidia-smi topo -m` as it is.
model: A100 80GB
cpus: 64
hostMemoryGiB: 512
topology: |
  GPU0 GPU1 GPU2 GPU3 CPU Affinity NUMA Affinity
  GPU0 X    NV12 SYS  SYS  0-31    0
  GPU1 NV12 X    SYS  SYS  0-31    0
  GPU2 SYS  SYS  X    NV12 32-63   1
  GPU3 SYS  SYS  NV12 X    32-63   1
