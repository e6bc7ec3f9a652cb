"""Random cases and long runs that look for faults on a GPU. `python -m tests.campaign --help` lists them."""
