"""BERT: its sub-word corpus, its masks, its pre-training task and its trained network."""
