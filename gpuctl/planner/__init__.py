"""`gpuctl plan`: the cheapest fleet that holds a cluster's pods.

Searches make drafts: `greedy` on a copy of the cluster, `patterns` on a `model` of it. Only
`carry_out`, which uses the real allocator and rules, turns a draft into a plan.
"""
