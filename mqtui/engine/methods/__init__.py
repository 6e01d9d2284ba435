"""The methods that round with error feedback. `preset/methods.py` lists them."""
