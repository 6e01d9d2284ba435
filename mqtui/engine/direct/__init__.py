"""Streaming without torch: plain weights go from the file through the CPU kernels into the output."""
