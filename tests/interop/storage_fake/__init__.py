"""A disk that fails and loses power, under the real binary.

`tracer.c` records and fails system calls, `disk` rebuilds what a power cut could leave of them,
and `scenes` holds the workloads and what must be true afterwards.
"""
