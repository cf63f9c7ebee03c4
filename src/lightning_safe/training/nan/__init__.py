"""Notices a NaN or an infinity, and finds the operation at which it began."""
