"""Loads a transformers model, and runs it on packed sequences, for the trainer and the engine.

Read source.py first, which finds and loads a model. The fast path is then layout.py (sequences as
one packed row), backbone.py (the model with its attention swapped) and attention.py. probe.py tests
it at start-up. A model that fails takes the fallback: its own forward pass, one sequence at a time.
"""
