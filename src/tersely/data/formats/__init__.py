"""Reading the rows of a file in any supported format."""
