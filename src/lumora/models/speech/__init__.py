"""Speech to text with Whisper: from an audio file to features, tokens and timed segments."""
