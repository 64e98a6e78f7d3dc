"""What a person sees of compiling: the progress bar, and a report as text or as a page."""
