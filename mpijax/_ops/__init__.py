"""The primitives, in families: each with its options, shape rules and transposes."""
