"""What measuring costs, in time and memory, against a plain fit."""
