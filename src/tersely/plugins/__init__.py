"""How a part is named and built, and how a user's own code is loaded and called."""
