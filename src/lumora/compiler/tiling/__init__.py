"""From a region to a tile program: tiles, blocks, register tiles and local buffers."""
