"""Triton tile programs, one file for each op. Each file's functions return a bound Launch."""
