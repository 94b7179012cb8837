"""Tells Paddle's and upstream's code, which may be rearranged, from the user's."""
