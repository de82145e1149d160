"""The rollout engines, which turn prompts' token ids into sampled tokens and their log-probs.

Read protocol.py first: it is all that the rest of a run knows of an engine. A request then passes
through:

    ServingEngine (serving.py)    the async front, which runs steps on a compute thread
    Scheduler (serving.py)        continuous batching: each step extends the running requests
    EngineBackend (backend.py)    owns the model and its scheduler, and takes new weights

There are two backends: embedded/ runs a transformers model itself, and vllm/ runs vLLM.
"""
