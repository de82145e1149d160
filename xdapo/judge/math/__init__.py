"""The judgers for maths, which compare the final answer of a response with a gold answer.

Read `judger.py` first. It finds the answer (`extract.py`) and tries an exact comparison
(`plain.py`). What needs algebra goes to a worker process (`symbolic.py`), which applies the rules
of `equivalence.py`, and those of `copies.py` against an answer that only repeats the question.
`strict.py` stands apart: it is the DAPO paper's string match.
"""
