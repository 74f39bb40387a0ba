"""Exact search among sparse rows."""
