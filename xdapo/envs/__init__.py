"""What happens within one rollout: the model's turns, and what answers it between them.

`agent_loop.py` generates one turn, `multi_turn.py` alternates turns with an environment's
observations, and `environments.py` holds the environments: tools, and a user's dialogue function.
"""
