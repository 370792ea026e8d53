"""Speed measurements, with other runners beside Anvil where they are installed."""
