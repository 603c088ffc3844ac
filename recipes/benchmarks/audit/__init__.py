"""The audit against cleanlab, MAPIE, the area under the margin, and a validation split."""
