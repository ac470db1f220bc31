"""Suites that time queries beside bulk work, under each way of sharing a device.

`lineups` lists each suite's rows, and `series` runs them from the main process, a round at a time.
Queries and bulk jobs run in workers that hold a `Server`, and training in ones that hold a
`Trainer`. A worker is stopped between its rounds.
"""
