"""Data that is read in order. The orders here are stored data, and never change."""
