"""The devices and kernels that a job runs on, and the proof that they work."""
