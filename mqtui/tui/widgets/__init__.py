"""Small controls that know nothing of presets."""
