"""The maths of the recipes, as pure functions that know nothing of models, packs or ranks.

`advantages.py` turns a step's rewards into advantages, before the batch goes to the trainer.
`loss.py` turns advantages and log-probs into the loss. Read them in that order.
"""
