"""Text generation, against llama.cpp and beside other work."""
