"""vLLM as a rollout engine.

Read backend.py first: it starts vLLM and steps it. worker.py runs inside vLLM's workers, and loads
the trainer's weights there.
"""
