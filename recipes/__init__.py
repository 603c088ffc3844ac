"""The `torchstab` command and what it runs. Recipes use only the public interface."""
