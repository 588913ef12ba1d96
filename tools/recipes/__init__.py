"""The recipes of the shipped bundles."""
