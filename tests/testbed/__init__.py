"""A disposable, real Kubernetes cluster, for tests, benchmarks and the playground."""
