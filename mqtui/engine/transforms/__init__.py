"""What changes weights before they are rounded: an adapter, and the transforms of `preset/methods.py`."""
