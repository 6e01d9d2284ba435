"""The module quantizer, with its rounding methods and transforms."""
