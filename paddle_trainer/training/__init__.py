"""Joins a trainer to the rest: the mixin, and the adapter that holds every hook."""
