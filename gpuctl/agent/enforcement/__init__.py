"""Measuring what containers use, and holding them to what they booked."""
