"""Running models: sampling from them and updating them."""
