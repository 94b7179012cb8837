"""The one error that reading a trace raises."""


class TraceError(ValueError):
    """A trace cannot be found or read. The message is one line, fit to show a user."""
