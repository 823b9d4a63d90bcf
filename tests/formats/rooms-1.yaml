apiVersion: v1
kind: Pod
metadata:
  name: train-0
  namespace: ml
  uid: 0b6f3c1e
  annotations:
    gpuctl.io/room: >-
      {"uid":"0b6f3c1e","atS":1767323045,"untilS":1767323255,"nodes":["a","b"],"isFirm":true,
      "gaveWay":["2305d46e412d"]}
spec:
  containers: [{name: main}]
---
apiVersion: v1
kind: Pod
metadata:
  name: large
  namespace: ml
  uid: 77aa01c2
  annotations:
    gpuctl.io/room: '{"uid":"77aa01c2","atS":1767323045,"untilS":1767337445,"isKept":true}'
spec:
  containers: [{name: main}]
