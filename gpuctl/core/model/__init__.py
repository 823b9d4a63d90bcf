"""The values that everything else speaks in: cards, requests, bookings and refusals."""
