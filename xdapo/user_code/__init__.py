"""Runs the user's judgers, tools and filters so that they cannot hang or corrupt a run.

Read `calls.py` first: it gives each call a deadline and its own copy of the arguments, on a thread
or in a process of `pool.py`. `watchdog.py` ends a launcher that such a call has frozen.
"""

CONFIG_MODULE = "xdapo_experiment"  # what a config file runs as; no other process can import it
