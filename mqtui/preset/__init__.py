"""Selectors, and the TOML files that give them schemes."""
