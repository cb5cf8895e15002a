"""What passes between the engine and a sandbox. Each header is followed by the bytes it counts."""

import struct

ORDER = struct.Struct("<ddQQQ")
"""CPU seconds and idle seconds; then the sizes of the program, the examiner and the input."""
REPLY = struct.Struct("<i8s?QQ")
"""The exit code, the limit and whether the sandbox is clean; then the sizes of the two outputs."""
