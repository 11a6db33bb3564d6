"""The part-of-speech tagger that judges word representations."""
