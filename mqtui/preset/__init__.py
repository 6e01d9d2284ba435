"""Schemes, selectors and the TOML files that combine them."""
