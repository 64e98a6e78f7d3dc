"""Pictures to arrays, as a checkpoint prescribes."""
