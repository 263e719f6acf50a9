"""Exceptions that users catch."""


class CorruptDataError(ValueError):
    """Compressed data is damaged, cut short, or in a format that this release cannot read."""
