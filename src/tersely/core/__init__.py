"""What every other package uses: the values, errors, settings, seeds and progress."""
