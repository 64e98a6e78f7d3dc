"""Images for vision models: reading them, preprocessing them, and encoding them for a prompt."""
