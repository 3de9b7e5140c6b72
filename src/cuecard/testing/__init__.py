"""Test a prompt change like a code change."""
