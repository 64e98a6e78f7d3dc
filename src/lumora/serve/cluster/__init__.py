"""Workers on a Ray cluster. The server stays the only door, with its keys, queues and metering."""
