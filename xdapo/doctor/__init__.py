"""The checks of `xdapo doctor`, which test this machine on random models and download nothing.

Read `checks.py` first: it lists every check, in the order of the report.
"""
