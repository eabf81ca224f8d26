"""The shipped engines, a folder each."""
