"""Every generative architecture of transformers, tiny and seeded, through our exporters."""
