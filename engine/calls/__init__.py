"""The path of one model call: routing, budget, admission, the wire, retries and price."""
