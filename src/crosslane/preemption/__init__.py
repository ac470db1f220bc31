"""The gates at which offline work waits for online work, in this process and in guests."""
