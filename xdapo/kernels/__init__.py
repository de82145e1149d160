"""Faster implementations of a model's operations, and the start-up checks that select them.

Read selection.py first. catalog.py pairs each kernel with its reference implementation, and a
kernel is used only if the two agree on this device. forwards.py is the one place that puts kernels
into a model. fallback.py decides what runs if the whole model then fails its probe.
"""
