"""Each kernel's share of the measured roofline, beside the vendor's library.

`series` runs the rows from the main process. They are listed in `cases`, and timed by `clock` in a
worker, which is replaced if a kernel kills it.
"""
