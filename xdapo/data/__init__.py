"""Turns the user's data into tokenized problems, and decides which one is drawn next.

Read `corpus.py` first: it builds a run's training and evaluation sets. It has `problems.py` read
each source: `locate.py` finds the files, a `*_rows.py` module parses each format, `shapes.py` finds
the question and the answer in a row, and `row_checks.py` warns of rows that look wrong.
`prompts.py` renders and tokenizes, and `sampler.py` draws.
"""
