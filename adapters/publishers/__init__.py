"""Services that finished results can be sent to. Every function here blocks."""
