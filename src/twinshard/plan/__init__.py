"""Layouts, schedules and plans as pure data. Nothing here imports torch."""
