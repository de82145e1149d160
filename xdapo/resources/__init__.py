"""Decides what a run computes on, before Ray starts or any weights load.

Read `placement.py` first: it says which devices train and which generate. `hardware.py` checks the
config against this machine, and `gpu.py` says how much of a GPU's memory a run can use.
"""
