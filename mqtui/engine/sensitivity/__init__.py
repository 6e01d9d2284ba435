"""Measure what each candidate scheme would cost each module."""
