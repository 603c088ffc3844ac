"""Measure how much a training run depends on any one training example."""

import pkgutil

# In a checkout this folder hides the installed package, which also holds callbacks and recipes.
__path__ = pkgutil.extend_path(__path__, __name__)
