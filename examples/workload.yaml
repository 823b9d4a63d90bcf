# Will this fit?  gpuctl simulate examples/pods.json examples/workload.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: summarise, namespace: ml}
spec:
  replicas: 3
  selector:
    matchLabels: {app: summarise}
  template:
    metadata:
      labels: {app: summarise}
    spec:
      containers:
      - name: main
        image: summarise:1
        resources:
          requests: {cpu: 2}
          limits: {gpuctl.io/memory: 6Gi}
