"""Messages, the formats in which models think, and chat models such as judges and critics."""
