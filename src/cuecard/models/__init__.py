"""Providers and the embedded engine, behind one small protocol."""
