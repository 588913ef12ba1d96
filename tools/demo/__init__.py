"""The demo and its scan."""
