"""What happens within one rollout: the model's turns, and what answers it between them.

    agent_loop.py    one turn, through any interruptions
    multi_turn.py    turns that alternate with an environment's observations
    protocol.py      what an environment is. They are in dialogue.py, tools.py and user_classes.py
    chat/            the endpoint through which a user's own agent asks for its turns
    rendering.py     from messages to tokens; decoding.py and tool_calls.py go the other way

`agent_setup.py` builds whichever of these the config's `agent` asks for.
"""
