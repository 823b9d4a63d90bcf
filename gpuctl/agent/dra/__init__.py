"""The front end for Dynamic Resource Allocation, in which the kubelet names the pod."""
