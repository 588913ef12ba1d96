"""Labelled datasets: layouts, splits, checks and planning."""
