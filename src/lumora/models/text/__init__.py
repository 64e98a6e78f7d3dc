"""Text to tokens and back, as a checkpoint prescribes."""
