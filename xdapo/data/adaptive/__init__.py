"""Adapts the draws to a run's rewards: curriculum, temperature, augmentation and progress bonus.

Read `sampler.py` first: its `AdaptiveSampler` applies whichever of the four are on.
"""
