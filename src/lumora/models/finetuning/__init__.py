"""Training a LoRA adapter: its data, its loss, its loop and its folder."""
