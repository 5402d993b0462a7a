"""What is counted in a run's logs, and the rules that name a trouble. `diagnose` and the trainers share them."""
