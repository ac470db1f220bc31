"""A large batch through the Files and Batches APIs: its rate, its memory, and queries beside it.

`suite` runs it and `summary` judges it. `corpus` writes the input and reads the output, `client`
speaks to the server, and `peer`, in a worker, embeds the same texts with no server.
"""
