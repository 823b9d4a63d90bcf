"""Binding pods with no kube-scheduler: the second way in which a reservation becomes a Binding."""
