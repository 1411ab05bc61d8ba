"""Atomic files, tables, figures and printable text."""
