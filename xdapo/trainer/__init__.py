"""Trains the model on a batch of judged groups, on one device or on many under FSDP2.

A step has one or more updates (optimizer steps, each on a mini-batch). An update accumulates the
gradients of its packs (microbatches of whole responses in one row, with no padding).

    Batch -> samples.py -> packing.py -> rank_assignment.py     once, in the launcher
          -> worker.py: forward.py -> algo/loss.py -> optimizer.py     on each rank
          -> stats.py -> metrics

Read `worker.py` first. `protocol.py` is all that the rest of a run knows of a trainer.
"""
