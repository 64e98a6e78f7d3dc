"""From a Transformers model to a `Definition`, and from its checkpoint to the weights of that."""
