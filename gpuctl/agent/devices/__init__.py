"""Preparing a container's devices, whichever way the kubelet asks for them."""
