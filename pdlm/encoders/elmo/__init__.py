"""ELMo: its pre-training task, and its trained network."""
