"""Read, decode, write and resume."""
