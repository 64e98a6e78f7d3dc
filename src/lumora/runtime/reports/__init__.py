"""What was compiled and why, as data, text, a page or a trace."""
