"""The public functions. Each turns its arguments into one config, and imports torch only when called."""
