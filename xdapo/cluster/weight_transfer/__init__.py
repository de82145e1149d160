"""Carries weights straight from a trainer's rank to an engine's worker.

`stream.py` sends them through a bucket, over a `Channel`. `cluster/weight_sync.py` directs it.
"""
