"""Operators: the plain form, the exportable form and the GPU kernel of each."""
