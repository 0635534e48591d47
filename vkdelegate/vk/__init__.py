"""The only code that talks to Vulkan."""
