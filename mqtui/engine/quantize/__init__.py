"""The module quantizer: from a scheme and a matrix to codes and scales."""
