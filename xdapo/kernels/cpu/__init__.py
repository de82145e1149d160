"""Faster layers for a CPU, built on oneDNN's matrix products.

Read linear.py first. training.py uses it for the trainer, and generation.py for the engine.
"""
