"""The presets. They are installed as `pdlm._presets`."""
