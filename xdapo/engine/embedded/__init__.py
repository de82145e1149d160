"""The embedded engine: continuous batching and a paged KV cache for a transformers model.

It needs no vLLM, and on one device it can generate from the trainer's model. Read backend.py first,
then scheduler.py (which requests run in a step) and model_runner.py (the forward passes).
"""
