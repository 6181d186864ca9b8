"""Hugging Face integration. Importing this package imports neither transformers nor its relatives."""
