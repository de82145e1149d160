"""Runs an experiment: it builds the parts, and moves rollouts and weights between them.

`loop.py` holds the training step, and is the file to read first. `setup.py` checks and builds what
comes before it, and `hooks.py` decides when to evaluate, export and write a checkpoint.
"""
