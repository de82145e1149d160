"""Judgers, which are xdapo's reward functions: each turns a response into a `Verdict`.

Read `protocol.py` first. `judgers.py` builds a judger from its config, and `scorer.py` applies it
to a rollout and adds the overlong penalty. The default judger is in `math/`, and the user's own
functions run through `function.py`, `trl.py` and `verl.py`.
"""
