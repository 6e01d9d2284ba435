"""The CPU back end, which is called `numba`."""
