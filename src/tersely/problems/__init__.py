"""Problems: read from users' files, or generated."""
