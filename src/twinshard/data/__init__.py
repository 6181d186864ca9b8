"""Reads text and chats, and packs their tokens into rows."""
