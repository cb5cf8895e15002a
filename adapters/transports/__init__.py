"""Ways to post bytes and get bytes back."""
