"""NVIDIA's DRA driver. ResourceSlices list its cards, and ResourceClaims are its bookings."""
