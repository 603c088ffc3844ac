"""Keeping a copy from writing files, logging, or reaching beyond the process."""
