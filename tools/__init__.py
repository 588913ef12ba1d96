"""Commands for maintainers. Run them from the repository root, as `python -m tools.NAME`."""
