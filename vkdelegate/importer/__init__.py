"""Turns what ExecuTorch's own Vulkan backend exported into plain graphs."""
