"""What is known of card models and whole machines, for emulation and offline estimates.

A real agent never reads these tables: it asks the driver.
"""
