"""Small tools that know nothing of training: files, threads, tasks and calls into users' code."""
