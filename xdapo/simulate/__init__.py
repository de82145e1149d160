"""The simulator behind `xdapo simulate`, which predicts a schedule's speed and waste.

Read `run.py` first: it drives the real replay buffer on a virtual clock. `engine.py` stands in for
an engine, `workload.py` for the model's responses, and `costs.py` says how long work takes.
"""
