"""What `torchstab benchmark` runs."""
