"""The verifier for SQL, which runs queries on SQLite."""
