"""Stored records: their versions, and how older ones are read."""
