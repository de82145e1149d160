"""Runs the trainer's ranks and the engines as Ray actors. A run on one device needs none of it.

The launcher is the process that runs the orchestrator, which Ray calls the driver.

Read `runtime.py` first. `remote_trainer.py` and `router.py` make many actors look like one trainer
and one engine, and `weight_sync.py` moves the weights from the first to the second.
"""
