"""Chooses a shader, its tiles and its grid for each kind of work, by shape and device."""
