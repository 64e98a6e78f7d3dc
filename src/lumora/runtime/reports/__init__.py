"""Reports of what was compiled and why: as data, text, an HTML page or a Chrome trace."""
