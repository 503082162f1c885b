"""One interface to the policy, a local model or a server, for whatever needs a reply in text."""
