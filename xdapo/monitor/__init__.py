"""What only shows a run: the console, the trackers, health warnings and the dashboard.

`monitor.py` is what the orchestrator talks to. Nothing here changes what is learnt.
"""
