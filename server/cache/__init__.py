"""The prefix cache: rows that outlive their request, found again by the keys that clients give them."""
