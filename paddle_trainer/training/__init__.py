"""Hooks into a trainer: the mixin, its arguments, the tracker, the clock and the events."""
