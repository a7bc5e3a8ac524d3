"""Quicker ways between the ranks of one host."""
