"""Devices. Each is found through the `lumora.devices` entry point."""
