"""Trains an agent that knows only an OpenAI-compatible API.

    the user's function --HTTP--> endpoint.py --> session.py --> the engine
           ^                      keys, waiting   requests become turns of token sequences
           |
       agent.py runs it, and takes its reward

`request.py` checks a request, `completion.py` words the answer, and `recorded.py` gives a resumed
episode its earlier answers again.
"""
