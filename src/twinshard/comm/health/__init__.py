"""Explains a job that has stalled, and ends one whose ranks are proven to disagree."""
