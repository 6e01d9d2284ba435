"""Work that needs torch, run in subprocesses: the requests, the queue and its history."""
