"""The records that the server itself appends to the log: one class for each record name.

To add one, subclass `base.AttestedRecord` or `base.ServerRecord` in any module of this package. `registry` finds it.
"""
