"""The presets and the named studies. They are installed as `pdlm._presets`."""
