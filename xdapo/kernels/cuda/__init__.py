"""Fused kernels for a GPU, in `torch.compile` where that can fuse them and otherwise in Triton.

Read modules.py first: it maps a model's modules to the kernels in layers.py and experts.py. Only
head.py and paged_attention.py need Triton, so import those lazily.
"""
