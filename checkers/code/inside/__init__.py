"""What runs inside a sandbox. It is sent as source, and needs only Python 3.10's own library."""
