"""What a step reports: its metrics, warnings about them, and copies for experiment trackers."""
