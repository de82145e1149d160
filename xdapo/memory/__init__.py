"""Estimates a run's memory before any weights load, by arithmetic on the model's config.

Read `estimate.py` first: it adds the engine's memory to the trainer's (`trainer.py`), for a model's
sizes (`shape.py`). `auto.py` uses the estimate to choose the settings that were left automatic.
`limits.py` warns of or refuses a run that does not fit, and `remedies.py` finds what would.
"""
