"""The release's number. A vendored or frozen copy of creche has no metadata to read it from."""

__version__ = "0.1.0"
