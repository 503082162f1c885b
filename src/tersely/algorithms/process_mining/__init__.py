"""Process mining on reasoning: from text to a trace, from a trace to a tree, and how a trace conforms."""
