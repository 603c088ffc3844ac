"""Giving each copy its own globals, closure variables, class attributes and data."""
