"""A stored folder, checked against its config, its manifest and its plan."""
