"""Every decoder of transformers, tiny and seeded, through export_causal_lm."""
