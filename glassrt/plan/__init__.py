"""What the compiler hands to the runtime: plain data, and the file that stores it."""
