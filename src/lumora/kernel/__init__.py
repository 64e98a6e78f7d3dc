"""From a region and a schedule to tile stages, and from those to loops."""
