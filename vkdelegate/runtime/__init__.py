"""Runs plain graphs on a Vulkan device. Imports neither torch nor executorch."""
