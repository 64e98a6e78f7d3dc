"""A self-hosted inference service."""
