"""Voxels with geometry: reading, writing, reorienting and resampling."""
