"""Turning readings into a TensorBoard layout, figures and a summary."""
