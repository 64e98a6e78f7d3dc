"""Runs workers on a Ray cluster. Requests still pass the server's keys, queues and metering."""
