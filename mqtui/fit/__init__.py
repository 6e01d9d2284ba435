"""The best preset within a budget, from a measurement of what each scheme costs each module."""
