"""The store of derived files: all that Anvil keeps on disk only because it is slow to make again.

Four rules hold for every kind. A file is named by a `keys.key` of all that it depends on. It is
checked when it is read. A damaged one counts as missing, and so is rebuilt. One that cannot be
written is done without.
"""
