"""What a run reports as it trains: its metrics, its rollouts and its troubles."""
