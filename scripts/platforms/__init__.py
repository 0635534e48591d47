"""Runs the stored files and the command on other drivers and systems. See __main__.py."""
