"""Executes plans and runs models. The only layer, beside the kernels, that imports torch."""
