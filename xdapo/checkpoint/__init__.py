"""What a run keeps on disk: its folder, its checkpoints and its journal.

`resume_point.py` decides where a launch goes on from. The orchestrator's `hooks.py` decides when a
checkpoint is written, and its `checkpoint_manager.py` writes one.
"""
