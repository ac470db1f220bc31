"""Suites that time a real `crosslane serve` over loopback.

`series` runs them from the main process, each on a `Site`: a server, and the workers around it.
`overhead`, `tail`, `bulk` and `soak` are the suites. `asker`, `loader` and `flood` are their
clients, and `direct` has the model with no server. Each of those four runs in a worker.
`batch` is a suite too, with its own client and peer.
"""
