"""The replay buffer, which decides which groups to generate, filter, train on and expire.

Read `replay.py` first. `filtering.py` is dynamic sampling's test of one group, `keep_rate.py`
tracks how many pass it, and `ledger.py` accounts for every generated token.
"""
