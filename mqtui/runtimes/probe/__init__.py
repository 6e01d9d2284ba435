"""Asks a runtime's own loader about a checkpoint's config and headers. Given the weights, vLLM also computes.

This package runs in the runtime's interpreter, which has no mqtui: it imports nothing from the rest of the
project, and nothing imports it. `mqtui.runtimes.loader_probe` starts it and speaks to it.
"""
