"""A stored folder, held against its config, its manifest and its plan."""
