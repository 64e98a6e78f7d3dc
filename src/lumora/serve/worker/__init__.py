"""What runs inside a worker's process. Only here are files opened and request bodies read."""
