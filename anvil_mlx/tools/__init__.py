"""What `anvil doctor`, `anvil eval` and `anvil bench` do."""
