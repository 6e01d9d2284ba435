"""The presets that ship with mqtui, one TOML file each."""
