"""Readers and writers of files, records and tables."""
