"""Environments and reinforcement learning inside the graph."""
