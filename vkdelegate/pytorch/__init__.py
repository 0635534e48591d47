"""The tools that need both torch and a GPU."""
